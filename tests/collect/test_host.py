"""Samples of the host and of the training process."""

import json
from types import SimpleNamespace

import psutil
import pytest

import otel_ml
from otel_ml._collect import host
from otel_ml._model.instruments import INSTRUMENTS, describe
from support import ROOT, wait_for


@pytest.fixture
def start(monkeypatch):
    """Starts sampling when called, so that a test can prepare the machine first."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    started = []

    def begin(interval_s=0.02):
        started.append(otel_ml.init(directory="data", sample_interval_s=interval_s))
        return started[-1]

    yield begin
    for one in started:
        one.close()


def values(run, name, **attributes):
    run.flush()
    return [
        row["value"]
        for row in otel_ml.read("data").samples(name).sort_by("time").to_pylist()
        if set(attributes.values()) <= set(json.loads(row["attributes"]).values())
    ]


def test_the_first_reading_does_not_wait_for_the_interval(start):
    run = start(interval_s=3600)

    limits = wait_for(lambda: values(run, "system.memory.limit"))

    assert limits == [psutil.virtual_memory().total]
    # A share of CPU needs two readings, and is not made up from one.
    assert values(run, "system.cpu.utilization") == []


def test_memory_and_cpu_follow_what_the_process_does(start):
    run = start()
    before = wait_for(lambda: values(run, "process.memory.usage"))[-1]
    cpu_s = values(run, "process.cpu.time", mode="user")[-1]

    ballast = b"x" * 200_000_000

    wait_for(lambda: values(run, "process.memory.usage")[-1] > before + len(ballast) / 2)
    wait_for(lambda: sum(range(10**6)) and values(run, "process.cpu.time", mode="user")[-1] > cpu_s)
    for name in ("process.cpu", "system.cpu", "system.memory", "system.filesystem"):
        wait_for(lambda name=name: any(values(run, f"{name}.utilization")))
        assert all(0 <= share <= 1 for share in values(run, f"{name}.utilization"))


def test_interfaces_are_summed_without_loopback_and_never_count_back(start, monkeypatch):
    rounds = [
        {"lo": 999, "left": 100, "right": 10},
        {"lo": 9999, "left": 150, "right": 20},
        {"left": 160},
        {"left": 5},
    ]

    def counters(**_):
        now = rounds.pop(0) if len(rounds) > 1 else rounds[0]
        return {name: SimpleNamespace(bytes_recv=n, bytes_sent=2 * n) for name, n in now.items()}

    monkeypatch.setattr(psutil, "net_io_counters", counters)
    run = start()

    wait_for(lambda: len(values(run, "system.network.io", way="receive")) >= 5)

    assert values(run, "system.network.io", way="receive")[:5] == [110, 170, 180, 185, 185]
    assert values(run, "system.network.io", way="transmit")[:2] == [220, 340]


def test_rdma_ports_are_summed_in_bytes_and_one_that_fails_is_not_counted_twice(
    start, monkeypatch, tmp_path, caplog
):
    def put(name, text):
        path = tmp_path / "infiniband" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "new").write_text(f"{text}\n")
        (tmp_path / "new").replace(path)

    def received():
        return values(run, "otel_ml.rdma.io", way="receive")

    put("mlx5_0/ports/1/counters/port_rcv_data", 100)
    put("mlx5_0/ports/1/counters/port_xmit_data", 200)
    put("rdmap16s27/ports/1/hw_counters/rx_bytes", 1)
    put("rdmap16s27/ports/1/hw_counters/tx_bytes", 2)
    put("mlx5_1/ports/1/counters/port_rcv_data", "N/A (no PMA)")
    monkeypatch.setattr(host, "RDMA_DEVICES", str(tmp_path / "infiniband"))
    run = start()
    wait_for(received)

    put("mlx5_0/ports/1/counters/port_rcv_data", "")
    count = len(received())
    wait_for(lambda: len(received()) > count + 2)
    put("mlx5_0/ports/1/counters/port_rcv_data", 110)

    wait_for(lambda: received()[-1] != 401)
    assert set(received()) == {401, 441}
    assert set(values(run, "otel_ml.rdma.io", way="transmit")) == {802}
    assert not caplog.records


def test_a_host_without_rdma_has_no_such_sample(start, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(host, "RDMA_DEVICES", str(tmp_path / "missing"))
    run = start()

    wait_for(lambda: values(run, "system.memory.usage"))

    assert values(run, "otel_ml.rdma.io") == []
    assert not caplog.records


def test_what_a_sandbox_hides_is_absent_and_the_rest_is_kept(start, monkeypatch, caplog):
    def refuse(*_, **__):
        raise PermissionError("/proc/stat")

    monkeypatch.setattr(psutil, "cpu_times", refuse)
    monkeypatch.setattr(psutil, "disk_io_counters", lambda **_: {})
    run = start()

    wait_for(lambda: len(values(run, "system.memory.usage")) >= 3)

    assert values(run, "system.cpu.utilization") == values(run, "system.disk.io") == []
    assert not caplog.records


def test_the_manual_lists_every_sample():
    manual = (ROOT / "docs/reference/samples.md").read_text()

    assert [
        name for name in INSTRUMENTS if f"`{name}`" not in manual and "cluster." not in name
    ] == []


def test_an_unknown_name_is_a_gauge_without_unit():
    assert describe("cluster.nodes")[:2] == ("gauge", "")
