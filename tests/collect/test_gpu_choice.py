"""Which GPUs each process samples."""

import pytest

import otel_ml
from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline
from otel_ml._collect.gpu import probe
from otel_ml._collect.sampler import Sampler
from support import fake_nvml, wait_for
from support.fake_nvml import error, gpu, uuid


def machine(count):
    return [gpu(number) for number in range(count)]


def power_by_gpu(at_least=1):
    """Each fake card draws 500 W plus its number, which shows that the right one was read."""
    with otel_ml.init(directory="data", sample_interval_s=0.02) as ctx:

        def rounds_passed():
            ctx.flush()
            archive = otel_ml.read("data")
            return (
                archive.samples("process.memory.usage").num_rows >= 3
                and archive.samples("hw.power").num_rows >= 2 * at_least
            )

        wait_for(rounds_passed)
    rows = otel_ml.read("data").samples("hw.power").to_pylist()
    return {row["gpu"]: row["value"] for row in rows}


@pytest.mark.parametrize(
    ("visible", "numbers"),
    [
        (None, [0, 1, 2, 3]),
        ("2", [2]),
        ("3,1", [3, 1]),
        (" 3, 1", [3, 1]),
        (uuid(2), [2]),
        (f"{uuid(3)[:9]},{uuid(0)}", [3, 0]),
        ("1,9,2", [1]),
        ("0,-1,1", [0]),
        ("GPU-", []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_cuda_visible_devices_chooses_the_cards(monkeypatch, caplog, visible, numbers):
    fake_nvml.install(monkeypatch, machine(4))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert power_by_gpu(len(numbers)) == {uuid(number): 500 + number for number in numbers}
    report = probe()
    assert [one["index"] for one in report.gpus] == list(map(str, numbers))
    assert report.problem is None if numbers else "CUDA_VISIBLE_DEVICES" in report.problem
    assert not caplog.records


def test_device_file_numbers_play_no_part(monkeypatch):
    fake_nvml.install(monkeypatch, [gpu(number, minor=(number + 2) % 8) for number in range(8)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6")

    assert power_by_gpu() == {uuid(6): 506}


def test_a_lost_card_does_not_renumber_the_others(monkeypatch, caplog):
    fake_nvml.install(monkeypatch, [gpu(0, handle=error("GpuIsLost")), gpu(1), gpu(2)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")

    assert power_by_gpu() == {uuid(1): 501}
    assert "Cannot read GPU 0" in caplog.text


@pytest.mark.parametrize(("visible", "numbers"), [("0", [2]), ("1,0", [4, 2]), (uuid(4), [4])])
def test_cards_that_the_job_may_not_open_have_no_number(monkeypatch, caplog, visible, numbers):
    cards = [gpu(n) if n in (2, 4) else gpu(n, handle=error("NoPermission")) for n in range(6)]
    fake_nvml.install(monkeypatch, cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    assert power_by_gpu(len(numbers)) == {uuid(number): 500 + number for number in numbers}
    assert [one["index"] for one in probe().gpus] == list(map(str, numbers))
    assert not caplog.records


@pytest.mark.parametrize(("order", "warns"), [("FASTEST_FIRST", True), ("PCI_BUS_ID", False)])
def test_numbers_on_a_machine_of_mixed_cards_get_a_warning(monkeypatch, caplog, order, warns):
    fake_nvml.install(monkeypatch, [gpu(0, name="NVIDIA T400"), gpu(1)])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)

    power_by_gpu()

    assert ("CUDA_DEVICE_ORDER=PCI_BUS_ID" in caplog.text) == warns


def sample(tmp_path, **options):
    """The GPUs that a sampler was given, those whose power it read, and all its names."""
    batches, given = [], []
    sampler = Sampler(
        emit=batches.append,
        on_gpus=given.extend,
        health=Health(),
        interval_s=0.01,
        directory=tmp_path,
        **options,
    )

    def samples(name):
        return [one for batch in list(batches) for one in batch if one.name == name]

    def gpus_came_round_again():
        firsts = [batch[0].attributes.get("hw.id") for batch in list(batches)]
        ids = [one for one in firsts if one]
        return len(ids) > len(set(ids)) and len(ids) < len(firsts) - 2

    sampler.start()
    try:
        wait_for(gpus_came_round_again)
    finally:
        sampler.stop(Deadline(60))
    return (
        [int(one["index"]) for one in given],
        sorted({int(one.value - 500) for one in samples("hw.power")}),
        {one.name for batch in batches for one in batch},
    )


TORCHRUN = {"TORCHELASTIC_RUN_ID": "job"}
SRUN = {"SLURM_NTASKS": "2", "SLURM_NNODES": "1"}
ONE_TASK = {"SLURM_NTASKS": "1", "SLURM_NNODES": "1", "SLURM_GPUS_PER_TASK": "2"}


@pytest.mark.parametrize(
    ("cards", "env", "visible", "sampled"),
    [
        (4, TORCHRUN, [None] * 4, [[0], [1], [2], [3]]),
        (4, TORCHRUN, [None] * 2, [[0, 2], [1, 3]]),
        (4, TORCHRUN, ["3,1"] * 2, [[3], [1]]),
        (1, TORCHRUN, [None] * 2, [[0], []]),
        (4, TORCHRUN, ["2,3"] * 3, [[2], [3], []]),
        (2, TORCHRUN | ONE_TASK, ["0,1"] * 2, [[0], [1]]),
        (4, {}, ["0", "1", "2"], [[0], [1], [2]]),
        (2, SRUN | {"SLURM_GPUS_ON_NODE": "2"}, ["0,1"] * 2, [[0], [1]]),
        (4, SRUN | {"SLURM_GPUS_PER_TASK": "h100:2"}, ["0,1", "2,3"], [[0, 1], [2, 3]]),
        (4, SRUN | {"SLURM_GPUS_ON_NODE": "4"}, ["0,1", "2,3"], [[0, 1], [2, 3]]),
        # Each task's cgroup shows it a different card as number 0.
        (1, SRUN | {"SLURM_GPUS_PER_TASK": "1"}, ["0", "0"], [[0], [0]]),
        (1, SRUN | {"SLURM_TRES_BIND": "gres/gpu:single:1"}, ["0", "0"], [[0], [0]]),
        (2, SRUN | {"SLURM_TRES_BIND": "gres/gpu:per_task:2"}, ["0,1"] * 2, [[0, 1]] * 2),
    ],
)
def test_ranks_on_a_node_sample_each_gpu_once(monkeypatch, tmp_path, cards, env, visible, sampled):
    fake_nvml.install(monkeypatch, machine(cards))
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    for rank, expected in enumerate(sampled):
        if visible[rank]:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible[rank])
        given, read, names = sample(tmp_path, local_rank=rank, local_world_size=len(sampled))

        assert read == expected
        assert given == expected if expected else len(given) == 1
        assert {"process.memory.usage", "otel_ml.gpu.process.memory.usage"} <= names
        assert ("system.memory.usage" in names) == (rank == 0)


def test_a_worker_samples_only_itself(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, machine(4))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    given, _, names = sample(tmp_path, scope="process", gpu_ids=["2"])

    assert given == [2]
    assert {name for name in names if not name.startswith("process.")} == {
        "otel_ml.gpu.process.memory.usage"
    }


def test_a_node_sampler_reads_every_gpu_and_no_process(monkeypatch, tmp_path):
    fake_nvml.install(monkeypatch, machine(3))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    _, read, names = sample(tmp_path, scope="node")

    assert read == [0, 1, 2]
    assert "system.memory.usage" in names
    assert not [name for name in names if "process" in name or "other" in name]


def test_two_nodes_of_four_ranks_give_eight_gpus_and_one_curve(script, tmp_path):
    source = """
        import sys
        import otel_ml

        with otel_ml.init(experiment="ddp", directory="data", sample_interval_s=0.2) as ctx:
            for step in range(5):
                ctx.report({"loss": 1 / (step + 1)}, step=step)
            ctx.flush(timeout_s=60)
            print("ready")
            sys.stdin.read()
    """
    ranks = []
    for rank in range(8):
        node, local_rank = divmod(rank, 4)
        env = fake_nvml.child_env(tmp_path, [gpu(4 * node + card) for card in range(4)]) | {
            "OTEL_RESOURCE_ATTRIBUTES": f"host.name=node-{node}",
            "RANK": str(rank),
            "WORLD_SIZE": "8",
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": "4",
            "TORCHELASTIC_RUN_ID": "job-17",
        }
        ranks.append(script(source, env=env))

    def series(name):
        rows = otel_ml.read("data").samples(name).to_pylist()
        return {(row["host"], row["rank"], row["gpu"]) for row in rows}

    for child in ranks:
        assert child.stdout.readline() == "ready\n", child.stderr.read()
    wait_for(lambda: len(series("hw.power")) >= 8)
    for child in ranks:
        _, errors = child.communicate("")
        assert child.returncode == 0, errors

    assert series("hw.power") == {(f"node-{rank // 4}", rank, uuid(rank)) for rank in range(8)}
    assert series("system.memory.usage") == {("node-0", 0, None), ("node-1", 4, None)}
    assert len(series("process.memory.usage")) == 8
    assert otel_ml.read("data").trials().num_rows == 1
    assert otel_ml.read("data").curves("loss")["step"].to_pylist() == list(range(5))


def test_ranks_that_lightning_starts_divide_the_gpus(script, tmp_path):
    source = """
        import os, sys
        import otel_ml

        with otel_ml.init("e", "t", directory="data", rank=int(os.environ["LOCAL_RANK"])):
            sys.stdin.read()
    """
    machine = fake_nvml.child_env(tmp_path, [gpu(0), gpu(1)]) | {"WORLD_SIZE": "2"}
    ranks = [script(source, env=machine | {"LOCAL_RANK": str(rank)}) for rank in range(2)]

    def series(name):
        rows = otel_ml.read("data").samples(name).to_pylist()
        return {(row["rank"], row["gpu"]) for row in rows}

    wait_for(lambda: (tmp_path / "data").exists() and len(dict(series("hw.power"))) == 2)
    for child in ranks:
        child.communicate("")

    assert series("hw.power") == {(0, uuid(0)), (1, uuid(1))}
    assert series("system.memory.usage") == {(0, None)}


@pytest.mark.parametrize("recipe", [{}, {"RANK": "7", "WORLD_SIZE": "8"}])
@pytest.mark.parametrize(
    ("layout", "node", "cards"),
    [("7,1", 1, [0, 1, 2, 3]), ("3(x2),2", 2, [0, 2]), ("4,2(x2)", 2, [0, 2])],
)
def test_a_slurm_node_with_fewer_tasks_divides_its_gpus_by_its_own_count(
    monkeypatch, recipe, layout, node, cards
):
    fake_nvml.install(monkeypatch, machine(4))
    slurm = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": 7, "LOCALID": 0, "STEP_NUM_TASKS": 8}
    for name, value in (slurm | {"STEP_TASKS_PER_NODE": layout, "NODEID": node}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    for name, value in recipe.items():
        monkeypatch.setenv(name, value)

    assert set(power_by_gpu(len(cards))) == {uuid(card) for card in cards}
