"""The callback over long experiments, and when things around it break."""

import gc
import pickle
import socket
import threading
import time
import tracemalloc

import pytest

import otel_ml
from support import free_port, sweeps
from support.played_sweep import Player, result
from support.sweeps import archive, fit, rows


def callback(**options):
    from otel_ml.integrations.ray import TuneCallback

    return TuneCallback(**{**sweeps.QUICK, **options})


def footprint():
    """Our threads, and the bytes that our own lines have allocated and still hold."""
    from otel_ml._record.session import live_sessions

    for session in live_sessions():
        session.flush(60)
    gc.collect()
    # Each open segment has one compressor, which is traced only from when it is first replaced.
    ours = [tracemalloc.Filter(True, "*/otel_ml/*"), tracemalloc.Filter(False, "*/segment.py")]
    held = tracemalloc.take_snapshot().filter_traces(ours)
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("otel_ml")]
    return len(threads), sum(trace.size for trace in held.traces)


def assert_flat(early, late, slack=50_000):
    print(f"Threads and bytes: {early}, then {late}")
    assert late[0] <= early[0]
    assert late[1] - early[1] < slack


def test_threads_and_memory_stay_flat_over_a_thousand_trials(driver, tmp_path):
    def run():
        player, marks = Player(tmp_path, [callback()]), []
        tracemalloc.start()
        for number in range(1, 1001):
            player.tell("start", trial := player.add(number=number), "RUNNING")
            player.tell("result", trial, result=result(trial, 1, score=number))
            player.tell("complete", trial, "TERMINATED")
            if number in (100, 1000):
                marks.append(footprint())
        player.end()
        marks.append(footprint())
        tracemalloc.stop()
        return marks

    early, late, closed = driver.call(run)

    assert_flat(early, late)
    assert closed[0] == 0
    assert archive(tmp_path).trials()["status"].to_pylist() == ["finished"] * 1000


@pytest.mark.soak
def test_threads_and_memory_stay_flat_over_a_thousand_real_trials(driver, tmp_path):
    def trainable(config):
        otel_ml.init().report({"threads": threading.active_count()})
        return {"score": 1}

    def run():
        from ray import tune

        class Marks(tune.Callback):
            done, marks = 0, ()

            def on_trial_complete(self, **info):
                self.done += 1
                if self.done == 1:
                    tracemalloc.start()
                if self.done in (100, 1000):
                    self.marks += (footprint(),)

        marks = Marks()
        tuning = {"num_samples": 1000, "reuse_actors": True, "max_concurrent_trials": 2}
        fit(tmp_path, trainable, also=[marks], **tuning)
        tracemalloc.stop()
        return marks.marks

    # The agent remembers the journals of the last few seconds, however many those are.
    assert_flat(*driver.call(run, timeout_s=3000), slack=300_000)
    read = archive(tmp_path)
    assert read.trials()["status"].to_pylist() == ["finished"] * 1000
    threads = read.metrics("threads")["value"].to_pylist()
    assert len(threads) == 1000 and max(threads) <= min(threads) + 3


def test_a_trial_that_is_restored_fifty_times_leaks_nothing(driver, tmp_path):
    def run():
        player, marks = Player(tmp_path, [callback()]), []
        trial = player.add()
        tracemalloc.start()
        for number in range(1, 51):
            player.tell("start", trial, "RUNNING")
            player.tell("result", trial, result=result(trial, number, score=number))
            trial.handle_error(RuntimeError(f"fault {number}"))
            trial.set_status("PENDING")
            player.tell("recover", trial)
            if number in (5, 50):
                marks.append(footprint())
        tracemalloc.stop()
        player.tell("start", trial, "RUNNING")
        player.tell("complete", trial, "TERMINATED")
        player.end()
        return marks

    assert_flat(*driver.call(run))
    read = archive(tmp_path)

    assert [(t["status"], t["attempts"]) for t in rows(read.trials())] == [("finished", 51)]
    errors = read.attempts()["error"].to_pylist()
    assert errors == [f"RayError: fault {number}" for number in range(1, 51)] + [None]
    assert len(rows(read.spans(), name="attempt")) == 51


def test_odd_results_a_taken_port_and_a_failing_sink_raise_nothing(driver, tmp_path):
    def run():
        import numpy as np

        def sink(batch):
            raise OSError("down")

        port, loop = free_port(), {"deep": 1}
        loop["again"] = loop
        made = callback(send_to=[f"prometheus://127.0.0.1:{port}", sink], close_timeout_s=10)
        with socket.create_server(("127.0.0.1", port)):
            player = Player(tmp_path, [made])
            trial = player.add(api_key="hunter2", model=object())
            player.tell("start", trial, "RUNNING")
        odd = {"huge": 10**400, "array": np.ones(3), "one": np.ones(1), "loop": loop, "no": None}
        player.tell("result", trial, result={**result(trial, 1, good=0.5), **odd, 7: 7})
        from ray import cloudpickle

        pickle.loads(cloudpickle.dumps(made))  # While it is at work.
        player.end()

    driver.call(run)
    read = archive(tmp_path)

    values = {row["name"]: row["value"] for row in rows(read.metrics())}
    assert {"good": 0.5, "one": 1, "7": 7, "loop/deep": 1}.items() <= values.items()
    assert "array" not in values
    assert "hunter2" not in read.trials()["params"][0].as_py()
    assert "Cannot serve /metrics" in driver.output and "was not sent to sink" in driver.output


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"send_to": "ftp://there"}, "Start it with one of"),
        ({"send_to": "katib://"}, "otel_ml.init"),
        ({"directory": "s3://bucket"}, "send_to"),
        ({"experiment": ""}, "experiment name"),
        ({"alarms": "missing.toml"}, "missing.toml"),
        ({"sample_interval_s": -1}, "at least 0"),
    ],
)
def test_mistakes_are_refused_when_the_callback_is_made(needs_ray, options, hint):
    with pytest.raises(otel_ml.ConfigError, match=hint):
        callback(**options)


def test_storage_that_is_no_folder_gets_the_archive_too(driver, tmp_path):
    from support.aws import Aws

    def trainable(config):
        otel_ml.init().report({"inner": 1})
        sweeps.report_and_save({"score": 1}, 1)

    def run(endpoint, bucket):
        from pyarrow import fs

        keys = {"access_key": "testing", "secret_key": "testing", "region": "us-east-1"}
        s3 = fs.S3FileSystem(endpoint_override=endpoint, **keys)
        fit(f"{bucket}/results", trainable, run={"storage_filesystem": s3})

    with Aws() as cloud, pytest.MonkeyPatch.context() as patch:
        driver.call(run, cloud.env["AWS_ENDPOINT_URL"], cloud.bucket)
        for name, value in cloud.env.items():
            patch.setenv(name, value)
        read = otel_ml.read(f"s3://{cloud.bucket}/results/sweep/otel-ml-data")

        [attempt] = rows(read.attempts())
        assert attempt["status"] == "finished"
        assert attempt["attributes"]["storage_path"].startswith(f"s3://{cloud.bucket}/results/")
        assert len(read.metrics("inner", "score")) == 2


def test_alarms_stop_a_trial_by_its_steps_and_a_trial_that_hangs(driver, tmp_path):
    def trainable(config):
        from ray import tune

        ctx = otel_ml.init()
        if config["fault"] is None:
            return {"score": 1}
        ctx.report({"grad": float("nan")})
        while True:
            time.sleep(600 if config["fault"] == "hangs" else 0.2)
            tune.report({"score": 0})

    def run():
        from ray import tune

        alarm = otel_ml.Alarm("diverged", "nonfinite()", then=["stop_trial"])
        space = {"fault": tune.grid_search(["hangs", "reports", None])}
        tuning = {"reuse_actors": True, "max_concurrent_trials": 1}
        return fit(tmp_path, trainable, space, callback={"alarms": [alarm]}, **tuning)

    tuned = driver.call(run)

    assert set(tuned.values()) == {"TERMINATED"}
    assert archive(tmp_path).trials()["status"].to_pylist() == ["stopped", "stopped", "finished"]
