"""Errors that the driver reports of a GPU."""

import json

import otel_ml
from support import fake_nvml, terminal, wait_for
from support.fake_nvml import HANG, gpu, uuid


def xids():
    rows = otel_ml.read().events("otel_ml.gpu.xid").to_pylist()
    return [{"rank": row["rank"], **json.loads(row["body"])} for row in rows]


def test_an_error_just_before_the_end_is_recorded_with_its_gpu_and_meaning(monkeypatch):
    driver = fake_nvml.install(monkeypatch, [gpu(0), gpu(1)])

    with otel_ml.init(sample_interval_s=3600):
        wait_for(lambda: len(driver.listeners) == 2)
        for _ in range(300):
            driver.xid(1, 79)
        driver.xid(0, 999)

    fallen = "the GPU has fallen off the bus"
    assert xids() == [
        {"rank": 0, "gpu": uuid(1), "index": "1", "code": 79, "meaning": fallen},
        {"rank": 0, "gpu": uuid(0), "index": "0", "code": 999, "meaning": None},
    ]
    assert not driver.listeners
    shown = terminal.run("show")
    assert shown.line("Xid")[1:3] == ["79", "1"] and fallen in shown.out
    assert [row["code"] for row in terminal.run("show", "--json").json()["xids"]] == [79, 999]


def test_an_error_is_on_disk_before_a_kill_even_while_readings_hang(script, tmp_path):
    env = fake_nvml.child_env(tmp_path, [gpu(0, power_mw=HANG, xids=[119])])
    child = script("import otel_ml; ctx = otel_ml.init(); print(); input()", env=env)
    child.stdout.readline()

    wait_for(xids)
    child.kill()

    assert [one["code"] for one in xids()] == [119]


def test_a_rank_listens_only_to_the_gpu_that_it_samples(monkeypatch):
    driver = fake_nvml.install(monkeypatch, [gpu(0, xids=[48]), gpu(1, xids=[31])])
    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))

    with otel_ml.init(trial="t"):
        wait_for(lambda: driver.listeners)

    assert [(one["rank"], one["code"]) for one in xids()] == [(1, 31)]
