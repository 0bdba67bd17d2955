"""What each launcher's variables say about a rank's GPU and its job."""

import pytest

import otel_ml
from support import fake_nvml, wait_for
from support.fake_nvml import gpu, uuid

# Two nodes of four ranks, seen from the second. `#` is the rank, and `@` its number on the node.
SRUN = {
    "SLURM_JOB_ID": "7001",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "#",
    "SLURM_LOCALID": "@",
    "SLURM_NODEID": "1",
    "SLURM_NNODES": "2",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
}
SRUN_PER_NODE = SRUN | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_NTASKS": "2"}
SRUN_PER_NODE |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
TORCH = {"RANK": "#", "WORLD_SIZE": "8", "MASTER_ADDR": "node-0"}
DEEPSPEED = TORCH | {"LOCAL_RANK": "@", "LOCAL_SIZE": "4"}
PMI = {"PMI_RANK": "#", "PMI_SIZE": "8"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "#", "OMPI_COMM_WORLD_SIZE": "8"}
OPEN_MPI |= {"OMPI_COMM_WORLD_LOCAL_RANK": "@", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
LAUNCHERS = {
    "srun": SRUN,
    "srun --mpi=pmi2": SRUN | PMI | {"PMI_JOBID": "7001.0"},
    "DeepSpeed": DEEPSPEED,
    "DeepSpeed under srun": SRUN_PER_NODE | DEEPSPEED,
    "a script that starts ranks under srun": SRUN_PER_NODE | TORCH | {"LOCAL_RANK": "@"},
    "mpirun in a Slurm job": SRUN_PER_NODE | OPEN_MPI,
    "mpirun, and a script that sets RANK": OPEN_MPI | TORCH,
    "MVAPICH": PMI | {"MV2_COMM_WORLD_LOCAL_RANK": "@", "MV2_COMM_WORLD_LOCAL_SIZE": "4"},
    "Cray": PMI | {"PALS_LOCAL_RANKID": "@"},
    "Lightning's ddp": {"LOCAL_RANK": "@", "WORLD_SIZE": "8", "MASTER_ADDR": "node-0"},
    "Lightning's ddp_spawn": {"LOCAL_RANK": "@"},
}


def set_variables(monkeypatch, variables, local_rank=0):
    for name, value in variables.items():
        value = value.replace("#", str(4 + local_rank)).replace("@", str(local_rank))
        monkeypatch.setenv(name, value)


def sampled(name):
    return {(row["rank"], row["gpu"]) for row in otel_ml.read().samples(name).to_pylist()}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_rank_claims_its_own_gpu(monkeypatch, column, launcher):
    fake_nvml.install(monkeypatch, [gpu(number) for number in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5")

    for local_rank in (0, 3):
        set_variables(monkeypatch, LAUNCHERS[launcher], local_rank)
        with otel_ml.init("e", "t", rank=4 + local_rank, world_size=8, sample_interval_s=0.02):
            wait_for(lambda rank=4 + local_rank: rank in dict(sampled("hw.power")))

    assert sampled("hw.power") == {(4, uuid(2)), (7, uuid(5))}
    assert column("attempts", "gpus") == [[uuid(2)], [uuid(5)]]
    assert sampled("system.memory.usage") == {(4, None)}


def test_spawned_ranks_that_only_tell_init_claim_their_own_gpu(script, tmp_path, column):
    source = """
        import multiprocessing, sys
        import otel_ml

        def train(rank, done):
            with otel_ml.init("e", "t", rank=rank, world_size=2):
                done.wait()

        if __name__ == "__main__":
            done = multiprocessing.Event()
            for rank in range(2):
                multiprocessing.Process(target=train, args=(rank, done)).start()
            sys.stdin.read()
            done.set()
    """
    job = script(source, env=fake_nvml.child_env(tmp_path, [gpu(number) for number in range(4)]))
    wait_for(lambda: (tmp_path / "otel-ml-data").exists() and len(dict(sampled("hw.power"))) == 2)
    job.communicate("")

    assert column("attempts", "gpus") == [[uuid(0)], [uuid(1)]]


TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "456", "GROUP_WORLD_SIZE": "2"}
RANDOM_ID = "0b9e3c1a-5d2f-4c7e-9a10-3f6b8d2e4a55"


@pytest.mark.parametrize(
    ("variables", "trial"),
    [
        (SRUN_PER_NODE, "slurm-7001.0-456"),
        (SRUN_PER_NODE | {"SLURM_JOB_ID": "45"}, "slurm-45.0-456"),
        (SRUN_PER_NODE | {"SLURM_STEP_ID": "3"}, "slurm-7001.3-456"),
        # An `srun` for each node, and then none at all.
        (SRUN_PER_NODE | {"SLURM_STEP_ID": "1", "SLURM_STEP_NUM_TASKS": "1"}, "slurm-7001-456"),
        ({"SLURM_JOB_ID": "7002"}, "slurm-7002-456"),
        ({"PBS_JOBID": "88.server"}, "pbs-88-456"),
        ({"LSB_JOBID": "99"}, "lsf-99-456"),
        (SRUN_PER_NODE | {"TORCHELASTIC_RUN_ID": "7001"}, "torchrun-7001"),
        (SRUN_PER_NODE | {"TORCHELASTIC_RUN_ID": RANDOM_ID}, f"torchrun-{RANDOM_ID}"),
        ({}, "torchrun-456"),
    ],
)
def test_a_fixed_rendezvous_id_does_not_make_jobs_one_trial(monkeypatch, variables, trial):
    set_variables(monkeypatch, TORCHRUN | variables)

    with otel_ml.init() as ctx:
        assert ctx.name == trial
