"""What is read from a GPU, and what happens when it cannot be."""

import collections
import json
import os
import threading

import pynvml
import pytest

import otel_ml
from otel_ml._collect import gpu as gpu_module
from otel_ml._model.instruments import INSTRUMENTS
from support import fake_nvml, wait_for
from support.fake_nvml import GIB, HANG, error, gpu, uuid

OWN = "otel_ml.gpu.process.memory.usage"
OTHERS = "otel_ml.gpu.other.processes"
OTHERS_MEMORY = "otel_ml.gpu.other.memory.usage"


def readings(ctx):
    """The values recorded so far, by name."""
    ctx.flush()
    found = collections.defaultdict(list)
    for row in otel_ml.read("data").samples().sort_by("time").to_pylist():
        found[row["name"]].append(row["value"])
    return found


def sampling():
    return otel_ml.init(directory="data", sample_interval_s=0.02)


def record(until="hw.temperature", count=3):
    with sampling() as ctx:
        wait_for(lambda: len(readings(ctx)[until]) >= count)
        return {name: values for name, values in readings(ctx).items() if values}


def sampler_threads():
    names = {thread.name for thread in threading.enumerate()}
    return names & {"otel_ml-gpu-sampler", "otel_ml-host-sampler"}


def test_the_h100_recording_reads_back_in_standard_units(monkeypatch, caplog):
    rows = fake_nvml.recording()
    fake_nvml.install(monkeypatch, [gpu(0, rows=list(rows))])

    found = record(count=len(rows))

    expected = {
        "hw.gpu.utilization": [row["utilization"]["gpu"] / 100 for row in rows],
        "hw.gpu.memory.usage": [row["memory"]["used"] for row in rows],
        "hw.gpu.memory.limit": [85520809984] * len(rows),
        "hw.power": [row["power_mw"] / 1000 for row in rows],
        "hw.energy": [row["energy_mj"] / 1000 for row in rows],
        "hw.temperature": [row["temperature_c"] for row in rows],
        "otel_ml.gpu.power.limit": [700] * len(rows),
        "otel_ml.gpu.clock": [row["sm_clock_mhz"] * 1e6 for row in rows],
        "otel_ml.gpu.throttle.reasons": [row["throttle_reasons"] for row in rows],
        OWN: [row["processes"][0]["used"] for row in rows],
        OTHERS: [0] * len(rows),
    }
    assert {name: found[name][: len(rows)] for name in expected} == expected
    assert set(found) <= set(INSTRUMENTS)
    assert not caplog.records


def test_every_sample_names_its_gpu_and_none_a_pid(monkeypatch):
    fake_nvml.install(monkeypatch, [gpu(0, ecc_corrected=5, ecc_uncorrected=1)])
    record()

    rows = [row for row in otel_ml.read("data").samples().to_pylist() if row["gpu"]]

    assert len({(row["name"], row["attributes"]) for row in rows}) == 17
    errors = {}
    for row in rows:
        attributes = json.loads(row["attributes"])
        errors[attributes.pop("error.type", None)] = row["value"]
        if row["name"] == "hw.gpu.io":
            assert attributes.pop("network.io.direction") in ("receive", "transmit")
            assert attributes.pop("otel_ml.gpu.link") == "nvlink"
        assert attributes == {
            "hw.id": uuid(0),
            "hw.name": "NVIDIA H100 80GB HBM3",
            "hw.type": "gpu",
            "otel_ml.gpu.index": "0",
        }
    assert (errors["corrected"], errors["uncorrected"]) == (5, 1)


def test_nvlink_traffic_is_that_of_all_links_in_bytes(monkeypatch):
    links = [{"rx_kib": 2**40, "tx_kib": 1}, {"rx_kib": 3, "tx_kib": 20}]
    fake_nvml.install(monkeypatch, [gpu(0, nvlinks=links)])
    record()

    rows = otel_ml.read("data").samples("hw.gpu.io").to_pylist()

    found = {json.loads(row["attributes"])["network.io.direction"]: row["value"] for row in rows}
    assert found == {"receive": (2**40 + 3) * 1024, "transmit": 21 * 1024}


@pytest.mark.parametrize("refusal", ["NotSupported", "Unknown"])
def test_energy_nvlink_and_xids_are_absent_in_silence(monkeypatch, caplog, refusal):
    lacking = dict.fromkeys(["energy_mj", "nvlinks", "xids"], error(refusal))
    fake_nvml.install(monkeypatch, [gpu(0, **lacking), gpu(1, **lacking | {"nvlinks": []})])

    with sampling() as ctx:
        wait_for(lambda: len(readings(ctx)["hw.power"]) >= 4)
        assert "otel_ml-xid" not in {thread.name for thread in threading.enumerate()}

    assert otel_ml.read("data").samples("hw.energy", "hw.gpu.io").num_rows == 0
    assert not caplog.records


def test_unsupported_utilisation_is_absent_with_a_reason(monkeypatch, caplog):
    fake_nvml.install(monkeypatch, [gpu(0, utilization=error("NotSupported"))])

    found = record()
    (probed,) = gpu_module.probe().gpus

    assert "hw.gpu.utilization" not in found
    assert set(found["hw.gpu.memory.usage"]) == {10 * GIB}
    assert probed["absent"] == {"hw.gpu.utilization": "Not Supported"}
    assert "hw.gpu.memory.usage" in probed["readings"]
    assert not caplog.records


@pytest.mark.parametrize("visible", [None, "0", "MIG-5ca1ab1e"])
def test_a_mig_slice_gives_its_own_memory_and_its_cards_power(monkeypatch, caplog, visible):
    part = gpu(
        0,
        uuid="MIG-5ca1ab1e",
        utilization=error("InvalidArgument"),
        power_mw=error("InvalidArgument"),
        memory={"total": 10 * GIB, "used": GIB},
    )
    fake_nvml.install(monkeypatch, [gpu(0, memory=error("NoPermission"), slices=[part])])
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    found = record()

    assert set(found["hw.gpu.memory.limit"]) == {10 * GIB}
    assert set(found["hw.power"]) == {500}
    assert "hw.gpu.utilization" not in found
    assert set(otel_ml.read("data").samples("hw.power")["gpu"].to_pylist()) == {"MIG-5ca1ab1e"}
    assert not caplog.records


@pytest.mark.parametrize("memory", [error("NotSupported"), {"total": 0, "used": 0}])
def test_unified_memory_leaves_power_and_temperature(monkeypatch, caplog, memory):
    fake_nvml.install(monkeypatch, [gpu(0, memory=memory)])

    found = record()

    assert (found["hw.power"][0], found["hw.temperature"][0]) == (500, 60)
    assert not [name for name in found if name.startswith("hw.gpu.memory")]
    assert not caplog.records


OURS = {"is_own_pid": True, "used": GIB}
FOREIGN = {"pid": 2**23 + 1, "used": 3 * GIB}


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ([OURS], {OWN: GIB, OTHERS: 0, OTHERS_MEMORY: 0}),
        ([OURS, FOREIGN], {OWN: GIB, OTHERS: 1, OTHERS_MEMORY: 3 * GIB}),
        ([FOREIGN], {}),
        ([FOREIGN, {"pid": 2**23 + 2, "used": GIB}], {OTHERS: 1}),
        ([{**OURS, "used": None}, {**FOREIGN, "used": None}], {OTHERS: 1}),
        ([], {}),
        (error("NoPermission"), {}),
    ],
    ids=["alone", "shared", "container", "shared container", "uncounted", "unlisted", "hidden"],
)
def test_use_by_process_is_recorded_only_where_it_is_known(monkeypatch, processes, expected):
    fake_nvml.install(monkeypatch, [gpu(0, processes=processes)])

    found = record()

    names = {OWN, OTHERS, OTHERS_MEMORY}
    assert {name: found[name][0] for name in names if name in found} == expected
    assert set(gpu_module.probe().gpus[0]["absent"]) == names - set(expected)


@pytest.mark.parametrize(
    "second",
    [
        {"pid": 0, "used": 4711},
        {"pid": 2**32 - 1, "used": 0},
        {"pid": 2**20, "used": None, "more_fields": {"usedGpuCcProtectedMemory": 0}},
    ],
)
def test_a_misread_list_of_processes_is_not_recorded(monkeypatch, second):
    fake_nvml.install(monkeypatch, [gpu(0, processes=[OURS, second])])

    assert not {OWN, OTHERS, OTHERS_MEMORY} & set(record())
    assert "Upgrade" in gpu_module.probe().gpus[0]["absent"][OTHERS]


# The oldest nvidia-ml-py has no such error.
MISMATCH = getattr(pynvml, "NVMLLibraryMismatchError", AttributeError)()


@pytest.mark.parametrize(
    "lack",
    [None, pynvml.NVMLError(13), pynvml.NVMLError(26), MISMATCH],
    ids=["not in the package", "not in the driver", "removed", "mismatch"],
)
@pytest.mark.parametrize(
    ("functions", "absent"),
    [
        (["Temperature", "CurrentClocksThrottleReasons"], set()),
        (["TemperatureV", "CurrentClocksEventReasons", "ComputeRunningProcesses"], set()),
        (["Temperature", "TemperatureV"], {"hw.temperature"}),
    ],
    ids=["new", "old", "neither"],
)
def test_functions_may_come_and_go(monkeypatch, caplog, lack, functions, absent):
    def refuse(*_):
        raise lack

    fake_nvml.install(monkeypatch, [gpu(0)])
    for name in functions:
        if lack is None:
            monkeypatch.delattr(pynvml, f"nvmlDeviceGet{name}")
        else:
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", refuse)

    found = record(until="hw.power", count=1)

    expected = {"hw.temperature": 60, "otel_ml.gpu.throttle.reasons": 0, OWN: 8 * GIB}
    assert {name: found[name][0] for name in expected if name in found} == {
        name: value for name, value in expected.items() if name not in absent
    }
    assert not caplog.records


@pytest.mark.parametrize(
    ("gpus", "init", "message"),
    [
        ([gpu(0, handle=error("NoPermission"))], None, "may not open GPU 0"),
        ([gpu(0, uuid=error("NoPermission"))], None, "Cannot read GPU 0"),
        ([], error("NoPermission"), "No GPU samples: Insufficient Permissions"),
    ],
)
def test_gpus_that_may_not_be_read_are_named(monkeypatch, caplog, gpus, init, message):
    fake_nvml.install(monkeypatch, gpus, init)

    with sampling():
        wait_for(lambda: message in caplog.text)

    assert "Insufficient Permissions" in gpu_module.probe().problem


@pytest.mark.parametrize("reason", ["LibraryNotFound", "DriverNotLoaded"])
def test_no_driver_means_no_gpu_samples_and_no_noise(monkeypatch, caplog, reason):
    fake_nvml.install(monkeypatch, [], init=error(reason))

    found = record(until="system.memory.usage")

    assert not [name for name in found if name.startswith(("hw.", "otel_ml.gpu."))]
    assert not caplog.records
    assert "No usable NVIDIA driver" in gpu_module.probe().problem


def test_a_broken_driver_is_named(monkeypatch, caplog):
    fake_nvml.install(monkeypatch, [], init=error("LibRmVersionMismatch"))

    with sampling():
        wait_for(lambda: "version mismatch" in caplog.text)

    assert "version mismatch" in gpu_module.probe().problem


def test_a_failing_gpu_is_reported_once_and_sampled_again_when_it_recovers(monkeypatch, caplog):
    driver = fake_nvml.install(monkeypatch, [gpu(0, power_mw=error("GpuIsLost")), gpu(1)])

    with sampling() as ctx:
        wait_for(lambda: len(readings(ctx)["hw.power"]) >= 3)
        assert set(readings(ctx)["hw.power"]) == {501}
        driver.gpus[0]["power_mw"] = 123_000
        wait_for(lambda: 123 in readings(ctx)["hw.power"])
        assert caplog.text.count("Cannot read GPU 0: GPU is lost") == 1


@pytest.mark.parametrize("where", ["init", "reading"])
def test_a_hung_driver_stops_neither_host_samples_nor_close(monkeypatch, caplog, where):
    monkeypatch.setattr(gpu_module, "HUNG_AFTER_S", 0.1)
    init = HANG if where == "init" else None
    driver = fake_nvml.install(monkeypatch, [gpu(0, power_mw=HANG)], init=init)

    try:
        with otel_ml.init(directory="data", sample_interval_s=0.02, close_timeout_s=1000) as ctx:
            wait_for(lambda: "has not answered" in caplog.text)
            before = len(readings(ctx)["system.memory.usage"])
            wait_for(lambda: len(readings(ctx)["system.memory.usage"]) > before + 3)
            assert caplog.text.count("has not answered") == 1
        assert "did not answer" in gpu_module.probe().problem
        assert sampler_threads() == {"otel_ml-gpu-sampler"}
    finally:
        driver.wake.set()

    wait_for(lambda: not sampler_threads())
    assert otel_ml.read("data").samples("hw.temperature").num_rows == 0


def test_the_training_thread_never_calls_the_driver(monkeypatch):
    driver = fake_nvml.install(monkeypatch, [gpu(0)])

    record()

    assert driver.threads == {"otel_ml-gpu-sampler"}
    wait_for(lambda: not sampler_threads())


def test_an_interval_of_zero_switches_samplers_off(monkeypatch):
    driver = fake_nvml.install(monkeypatch, [gpu(0)])

    with otel_ml.init(directory="data", sample_interval_s=0) as ctx:
        ctx.report({"loss": 1.0})
        assert not sampler_threads()

    assert not driver.threads
    assert otel_ml.read("data").samples("hw.power", "process.memory.usage").num_rows == 0


@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")
def test_a_real_gpu_gives_plausible_readings(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    found = record()

    assert all(0 < value < 120 for value in found["hw.temperature"])
    assert all(1e7 < value < 1e10 for value in found["otel_ml.gpu.clock"])
    assert all(0 <= value <= 1 for value in found.get("hw.gpu.utilization", []))
