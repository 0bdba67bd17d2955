"""Which rank of which job this process is, from the variables that launchers set."""

import hashlib
import multiprocessing
import os
import re
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Launch:
    """`job` names the trial when the user does not. `key` is shared by the ranks of one start."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    job: str | None = None
    key: str | None = None
    guessed: bool = False  # Whether another job could come out with the same `job`.


def detect() -> Launch:
    # torchrun first: under Slurm or MPI it is the inner launcher.
    return _torch() or _mpi() or _slurm() or _lightning()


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
    world_size = _number("WORLD_SIZE", default=1)
    local_size = _number("LOCAL_WORLD_SIZE") or _slurm_local_size() or 1
    run_id = env.get("TORCHELASTIC_RUN_ID", "none")
    if run_id != "none":
        job = f"torchrun-{run_id[:36]}"
    elif "TORCHELASTIC_RUN_ID" in env and local_size == world_size:
        job = f"torchrun-{_short(_parent())}"
    elif multiprocessing.parent_process() and env.get("MASTER_ADDR") in ("localhost", "127.0.0.1"):
        job = f"spawn-{_short(_parent())}"
    elif "SLURM_JOB_ID" in env:
        job = _slurm_job()
    else:
        job = f"job-{_short(env.get('MASTER_ADDR', '') + ':' + env.get('MASTER_PORT', ''))}"
    key = f"{job}/{_number('TORCHELASTIC_RESTART_COUNT')}/{_number('SLURM_RESTART_COUNT')}"
    shared = world_size > 1 or "TORCHELASTIC_RUN_ID" in env
    local_rank = _number("LOCAL_RANK", "SLURM_LOCALID")
    ranks = (_number("RANK"), world_size, local_rank, local_size)
    return Launch(*ranks, job if shared else None, key, shared and job.startswith("job-"))


def _lightning() -> Launch:
    """Its launcher sets no RANK. The adapter gives that, and this lets ranks divide the GPUs."""
    if "LOCAL_RANK" not in os.environ:
        return Launch()
    # On several nodes this is too many, which still gives each rank the GPU of its own number.
    local_size = _number("WORLD_SIZE", default=1)
    return Launch(local_rank=_number("LOCAL_RANK"), local_world_size=local_size)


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
    return 0


def _slurm() -> Launch | None:
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    if "SLURM_JOB_ID" not in os.environ or "SLURM_PROCID" not in os.environ or size < 2:
        return None
    # The batch script itself sees SLURM_NTASKS too, but is no rank of a step.
    if "SLURM_STEP_ID" not in os.environ and os.environ.get("ENVIRONMENT") == "BATCH":
        return None
    local_size = _slurm_local_size() or _number("SLURM_NTASKS_PER_NODE", default=1)
    job = _slurm_job()
    key = f"{job}/{_number('SLURM_RESTART_COUNT')}"
    return Launch(_number("SLURM_PROCID"), size, _number("SLURM_LOCALID"), local_size, job, key)


def _mpi() -> Launch | None:
    size = _number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", default=1)
    if size < 2:
        return None
    ids = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID")
    found = next((os.environ[name] for name in ids if name in os.environ), None)
    job = _slurm_job() if "SLURM_STEP_ID" in os.environ and not found else None
    job = job or f"mpi-{_short(found or _parent())}"
    return Launch(
        _number("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
        size,
        _number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"),
        _number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", default=1),
        job,
        job,
    )
