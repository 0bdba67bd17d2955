"""Which rank of which job this process is, from the variables that launchers set."""

import hashlib
import multiprocessing
import os
import re
from dataclasses import dataclass

import psutil

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_OTHER_SCHEDULERS = {"PBS_JOBID": "pbs", "LSB_JOBID": "lsf"}
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
# A process's number on its node, and the count there: Open MPI, MPICH, MVAPICH and Cray's two.
_MPI_LOCAL = {
    "OMPI_COMM_WORLD_LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALRANKID": "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_RANK": "MV2_COMM_WORLD_LOCAL_SIZE",
    "PMI_LOCAL_RANK": "PMI_LOCAL_SIZE",
    "PALS_LOCAL_RANKID": "PALS_LOCAL_SIZE",
}


@dataclass(frozen=True)
class Launch:
    """`job` names the trial when the user does not. `key` is shared by the ranks of one start."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int | None = 1  # None if the launcher does not say.
    job: str | None = None
    key: str | None = None
    guessed: bool = False  # Whether another job could come out with the same `job`.


def detect() -> Launch:
    # torchrun first: under Slurm or MPI it is the inner launcher.
    return _torch() or _mpi() or _slurm() or _lightning()


def is_spawned_here() -> bool:
    """Whether `multiprocessing` started this process, for a job that has no other node."""
    return bool(multiprocessing.parent_process()) and (
        "MASTER_ADDR" not in os.environ or _has_one_node()
    )


def _has_one_node() -> bool:
    return os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1")


def _number(*names: str, default: int = 0) -> int:
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), default)


def _short(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _parent() -> str:
    parent = psutil.Process(os.getppid())
    return f"{parent.pid}@{parent.create_time():.0f}"


def _torch() -> Launch | None:
    env = os.environ
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    rank, world_size = _number("RANK"), _number("WORLD_SIZE", default=1)
    local_rank, local_size = _place_on_node(rank, world_size)
    run_id = env.get("TORCHELASTIC_RUN_ID", "none")
    if run_id != "none":
        job = _torchrun_job(run_id[:36])
    elif "TORCHELASTIC_RUN_ID" in env and local_size == world_size:
        job = f"torchrun-{_short(_parent())}"
    elif multiprocessing.parent_process() and _has_one_node():
        job = f"spawn-{_short(_parent())}"
    elif "SLURM_JOB_ID" in env:
        job = _slurm_job()
    else:
        job = f"job-{_short(env.get('MASTER_ADDR', '') + ':' + env.get('MASTER_PORT', ''))}"
    shared = world_size > 1 or "TORCHELASTIC_RUN_ID" in env
    return Launch(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_size,
        job=job if shared else None,
        key=f"{job}/{_number('TORCHELASTIC_RESTART_COUNT')}/{_number('SLURM_RESTART_COUNT')}",
        guessed=shared and job.startswith("job-"),
    )


def _torchrun_job(run_id: str) -> str:
    """Job scripts often fix `--rdzv-id`, so under a scheduler it only tells a job's parts apart."""
    env = os.environ
    variable = next((name for name in ("SLURM_JOB_ID", *_OTHER_SCHEDULERS) if env.get(name)), None)
    if variable is None or _UUID.fullmatch(run_id):
        return f"torchrun-{run_id}"
    job_id = env[variable].partition(".")[0]  # PBS adds its server's name.
    if re.search(rf"(?<!\d){re.escape(job_id)}(?!\d)", run_id):
        return f"torchrun-{run_id}"
    if variable in _OTHER_SCHEDULERS:
        return f"{_OTHER_SCHEDULERS[variable]}-{job_id}-{run_id}"
    # With an `srun` for each node, the agents of one torchrun are in different steps.
    agents = _number("GROUP_WORLD_SIZE", default=1)
    if "SLURM_STEP_ID" in env and _number("SLURM_STEP_NUM_TASKS", default=agents) >= agents:
        return f"{_slurm_job()}-{run_id}"
    return f"slurm-{job_id}-{run_id}"


def _place_on_node(rank: int, world_size: int) -> tuple[int, int | None]:
    """This rank's number on its node, and how many ranks are there."""
    outer_rank, outer_size = _place_by_mpi_or_slurm(world_size)
    local_rank = _number("LOCAL_RANK", default=outer_rank)
    size = _number("LOCAL_WORLD_SIZE", "LOCAL_SIZE") or outer_size  # torchrun's, DeepSpeed's.
    if not size and (world_size == 1 or _has_one_node()):
        return (rank if local_rank < 0 else local_rank), world_size
    if local_rank < 0:
        return 0, size or 1
    return local_rank, size or None


def _place_by_mpi_or_slurm(world_size: int) -> tuple[int, int]:
    """-1 and 0 for what is not known. A launcher of another number of processes is an outer one."""
    if _number(*_MPI_SIZES, default=world_size) == world_size:
        for rank, size in _MPI_LOCAL.items():
            if rank in os.environ:
                return _number(rank), _number(size)
    tasks = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=world_size)
    if tasks == world_size and not _is_batch_script():
        return _number("SLURM_LOCALID", default=-1), _slurm_local_size()
    return -1, 0


def _lightning() -> Launch:
    """Its launchers set no RANK, which the adapter gives, and `ddp_spawn` no WORLD_SIZE either."""
    if (local_rank := _number("LOCAL_RANK", default=-1)) < 0:
        return Launch()
    world_size = _number("WORLD_SIZE")
    local_size = world_size if world_size == 1 or _has_one_node() else 0
    return Launch(local_rank=local_rank, local_world_size=local_size or None)


def _slurm_job() -> str:
    return f"slurm-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}"


def _slurm_local_size() -> int:
    """The step's tasks on this node, or 0. "4(x2),3" is two nodes of four, then one of three."""
    node = _number("SLURM_NODEID")
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return _number("SLURM_NTASKS_PER_NODE")


def _slurm() -> Launch | None:
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    if "SLURM_JOB_ID" not in os.environ or "SLURM_PROCID" not in os.environ or size < 2:
        return None
    if _is_batch_script():
        return None
    rank, job = _number("SLURM_PROCID"), _slurm_job()
    key = f"{job}/{_number('SLURM_RESTART_COUNT')}"
    return Launch(rank, size, *_place_on_node(rank, size), job=job, key=key)


def _is_batch_script() -> bool:
    """It sees SLURM_NTASKS and SLURM_LOCALID too, but is no rank of a step."""
    return "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"


def _mpi() -> Launch | None:
    size = _number(*_MPI_SIZES, default=1)
    if size < 2:
        return None
    ids = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID")
    found = next((os.environ[name] for name in ids if name in os.environ), None)
    job = _slurm_job() if "SLURM_STEP_ID" in os.environ and not found else None
    job = job or f"mpi-{_short(found or _parent())}"
    rank = _number("OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return Launch(rank, size, *_place_on_node(rank, size), job=job, key=job)
