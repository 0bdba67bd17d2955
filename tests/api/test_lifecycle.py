import asyncio
import dataclasses
import json
import logging
import os
import signal
import sys
import threading
import time

import pytest

import otel_ml
from otel_ml._model import attempts
from otel_ml._record.session import live_sessions
from support import wait_for


def test_importing_starts_no_thread_and_loads_nothing_heavy(script):
    child = script("""
        import sys, threading, otel_ml
        heavy = lambda: {"pyarrow", "boto3", "grpc", "ray", "torch", "numpy"} & set(sys.modules)
        print(threading.active_count(), heavy())
        with otel_ml.init() as ctx:
            ctx.report({"a": 1})
        print(heavy())
    """)
    assert child.communicate() == ("1 set()\nset()\n", "")


def test_threads_have_names_and_end_with_the_context(receiver):
    before = set(threading.enumerate())
    with otel_ml.init(send_to=receiver.url):
        ours = set(threading.enumerate()) - before
    assert ours and all(thread.name.lower().startswith("otel") for thread in ours)
    wait_for(lambda: not any(thread.is_alive() for thread in ours))


def test_an_exception_is_recorded_and_propagates_unchanged(column):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        why: str

    error = Frozen("diverged")
    with pytest.raises(Frozen) as caught, otel_ml.init(strict=True) as ctx, ctx.span("epoch"):
        ctx.report({"loss": 1, "skipped": "text"})
        raise error

    assert caught.value is error
    assert column("metrics", "value") == [1]
    assert column("trials", "status") == ["failed"]
    assert column("spans", "error") == ["Frozen: diverged"] * 2
    assert "raise error" in json.loads(column("spans", "attributes")[0])["exception.stacktrace"]


@pytest.mark.parametrize(
    ("ending", "status"),
    [(KeyboardInterrupt(), "stopped"), (SystemExit(0), "stopped"), (SystemExit(3), "failed")],
)
def test_being_told_to_stop_is_no_failure(ending, status, column):
    with pytest.raises(type(ending)), otel_ml.init():
        raise ending
    assert column("trials", "status") == [status]


@pytest.mark.parametrize(
    ("ending", "status", "error"),
    [
        ("pass", "finished", None),
        ("1 / 0", "failed", "ZeroDivisionError: division by zero"),
        ("raise KeyboardInterrupt", "stopped", None),
        ("try: {}['k']\nfinally: ctx.close()", "failed", "KeyError: 'k'"),
    ],
)
def test_without_with_the_trial_is_closed_at_exit(script, column, ending, status, error):
    script(f"import otel_ml\nctx = otel_ml.init()\nctx.report(dict(a=1))\n{ending}").communicate()

    assert column("metrics", "value") == [1]
    assert (column("trials", "status"), column("trials", "error")) == ([status], [error])


@pytest.mark.parametrize(
    ("handler", "option", "status"),
    [
        (True, False, "stopped"),
        (True, True, "stopped"),
        (False, True, "stopped"),
        (False, False, "lost"),
    ],
)
def test_sigterm_never_leaves_a_trial_running(script, column, handler, option, status):
    child = script(f"""
        import signal, sys, time, otel_ml
        def mine(*_):
            print("mine")
            sys.exit(1)
        if {handler}:
            signal.signal(signal.SIGTERM, mine)
        with otel_ml.init(handle_sigterm={option}) as ctx:
            print(ctx.flush(60))
            while True:  # Python handles a signal that comes as a sleep begins only after it.
                time.sleep(0.05)
    """)
    assert child.stdout.readline() == "True\n"
    child.terminate()

    assert child.communicate()[0] == ("mine\n" if handler else "")
    assert column("trials", "status") == [status]


def test_a_killed_trial_is_seen_before_and_after_and_resumes_as_a_new_attempt(script, column):
    child = script("""
        import time, otel_ml
        ctx = otel_ml.init("e", "t")
        for step in range(213):
            ctx.report({"loss": -1.0 if step == 205 else 1.0}, step=step)
        print(ctx.flush(60))
        time.sleep(600)
    """)
    child.stdout.readline()
    assert column("trials", "status") == ["running"]
    child.kill()
    child.wait()
    assert column("trials", "status") == ["lost"]

    with otel_ml.init("e", "t") as ctx:
        for step in range(201, 301):
            ctx.report({"loss": 2.0}, step=step)

    assert column("attempts", "status") == ["lost", "finished"]
    assert (column("trials", "attempts"), column("trials", "step")) == ([2], [300])
    assert column("metrics", "attempt") == [1] * 213 + [2] * 100
    assert column("curves", "step") == list(range(301))
    assert column("curves", "value") == [1.0] * 201 + [2.0] * 100
    assert (column("summary", "min"), column("summary", "count")) == ([1.0], [301])


def test_heartbeats_keep_a_quiet_trial_alive_and_silence_does_not(column, monkeypatch):
    monkeypatch.setattr("otel_ml._record.pulse.HEARTBEAT_S", 0.05)
    with otel_ml.init(sample_interval_s=0) as ctx:
        ctx.report({"a": 1})
        ctx.report({"a": 2})
        ctx.flush(60)
        seen = lambda: otel_ml.read().attempts()["last_seen"].cast("int64")[0].as_py()  # noqa: E731
        first = seen()
        wait_for(lambda: seen() > first)
        assert column("trials", "status") == ["running"]

        now = time.time_ns()
        with monkeypatch.context() as later:
            later.setattr(attempts, "NO_REPORT_S", 0)
            later.setattr(attempts, "STALLED_GAPS", 0)
            assert column("trials", "status") == ["stalled"]
        seen_from_elsewhere = [_status_at(now + minutes * 60 * 10**9) for minutes in (1, 5, 15)]
        assert seen_from_elsewhere == ["running", "stalled", "lost"]


def _status_at(now_ns):
    (trial,) = otel_ml.read()._query(None, None, lambda query: query.all_trials)
    return trial.status(attempts.Moment(now_ns))


@pytest.mark.parametrize(
    "launcher",
    [
        {"RANK": "#", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "abc"},
        {"RANK": "#", "WORLD_SIZE": "2", "MASTER_ADDR": "node", "MASTER_PORT": "29500"},
        {
            "SLURM_PROCID": "#",
            "SLURM_STEP_NUM_TASKS": "2",
            "SLURM_JOB_ID": "7",
            "SLURM_STEP_ID": "0",
        },
        {"OMPI_COMM_WORLD_RANK": "#", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "n@1"},
    ],
)
def test_ranks_of_one_job_form_one_trial_and_a_restart_a_second_attempt(script, column, launcher):
    source = "import otel_ml\nwith otel_ml.init() as ctx: ctx.report(dict(loss=ctx.rank))"
    for _ in range(2):
        ranks = [{k: v.replace("#", rank) for k, v in launcher.items()} for rank in "10"]
        assert [child.wait() for child in [script(source, env=env) for env in ranks]] == [0, 0]

    assert (column("trials", "attempts"), column("trials", "ranks")) == ([2], [2])
    assert sorted(column("metrics", "rank")) == [0, 0, 1, 1]
    assert (column("curves", "value"), column("curves", "attempt")) == ([0], [2])


def test_one_process_can_run_many_trials(column):
    with otel_ml.init("sweep") as ctx:
        with ctx.trial("a", {"lr": 1}) as a:
            a.report({"loss": 1})
            a.set_params({"seed": 2})
        with pytest.raises(RuntimeError), ctx.trial("b") as b:
            raise RuntimeError
        b.report({"too late": 1})
        ctx.trial("a").report({"loss": 2})

    assert column("trials", "trial") == ["a", "b"]
    assert column("attempts", "status") == ["finished", "finished", "failed"]
    assert json.loads(column("attempts", "params")[0]) == {"lr": 1, "seed": 2}
    assert otel_ml.read().metrics(trial="a")["attempt"].to_pylist() == [1, 2]
    assert column("events", "name", "otel_ml.trial.start") == ["otel_ml.trial.start"] * 4


def test_spans_nest_whatever_the_environment_says(column, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setenv("OTEL_ATTRIBUTE_COUNT_LIMIT", "1")
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "1")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "host.name=node-3")
    with otel_ml.init(trial="long name") as ctx, ctx.span("epoch", {"number": 3}), ctx.span("eval"):
        ctx.report({"a": 1})

    assert column("spans", "name") == ["trial", "epoch", "eval"]
    assert column("spans", "parent_id") == [None, *column("spans", "span_id")[:2]]
    assert column("spans", "attributes")[1] == '{"number": 3}'
    assert (column("metrics", "trial"), column("attempts", "host")) == (["long name"], ["node-3"])


def test_variables_stand_in_for_arguments(monkeypatch, receiver, column):
    variables = {
        "EXPERIMENT": "e",
        "TRIAL": "t",
        "PARAMS": '{"a": 1}',
        "DIRECTORY": "here",
        "RANK": "3",
    }
    for name, value in {**variables, "SEND_TO": receiver.url}.items():
        monkeypatch.setenv(f"OTEL_ML_{name}", value)
    otel_ml.init(trial="argument wins").close()

    for archive in ("here", receiver.folder):
        row = [
            column("attempts", c, archive=archive)[0]
            for c in ("experiment", "trial", "rank", "params")
        ]
        assert row == ["e", "argument wins", 3, '{"a": 1}']


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ({"send_to": ["localhost:4318"]}, "http://"),
        ({"send_to": ["ftp://u:hunter2@x"]}, "grpc://"),
        ({"send_to": ["http://:4318"]}, "needs a host"),
        ({"send_to": ["http://u:hunter2@localhost:port"]}, "valid port"),
        ({"send_to": ["http://u:hunter2/x@localhost"]}, "percent-encode"),
        ({"send_to": [asyncio.sleep]}, "async def"),
        ({"send_to": [3]}, r"send\(batch\)"),
        ({"directory": "s3://bucket"}, "send_to"),
        ({"directory": os.devnull + "/x"}, "OTEL_ML_DIRECTORY"),
        ({"experiment": ""}, "1 to 1024"),
        ({"trial": "x" * 2000}, "1 to 1024"),
        ({"params": 3}, "dict"),
        ({"params": {"data": list(range(10**6))}}, "1 MiB"),
        ({"close_timeout_s": -1}, "at least 0"),
        ({"rank": 2**70}, "and under"),
        ({"queue_size": "many"}, "whole number"),
        ({"modes": {"a": "up"}}, '"min" or "max"'),
        ({"strict": "perhaps"}, "true or false"),
    ],
)
def test_bad_setup_fails_at_once_and_names_the_fix(arguments, fix):
    with pytest.raises(otel_ml.ConfigError, match=fix) as caught:
        otel_ml.init(**arguments)
    assert "hunter2" not in str(caught.value)
    assert not live_sessions()


def test_otel_sdk_disabled_makes_a_no_op_and_says_so(monkeypatch, said):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with otel_ml.init(strict=True) as ctx, ctx.span("s"), ctx.timer("t"), ctx.trial("x") as trial:
        trial.report({"a": 1})
        assert ctx.flush()

    assert os.listdir() == []
    assert len(said()) == len(said("OTEL_SDK_DISABLED")) == 1


def test_the_process_is_left_as_it_was_found():
    import random

    from opentelemetry import trace

    def state():
        handlers = signal.getsignal(signal.SIGTERM), logging.getLogger().handlers[:]
        return random.getstate(), trace.get_tracer_provider(), sys.excepthook, handlers

    before = state()
    with otel_ml.init() as ctx, ctx.span("s"):
        ctx.report({"a": 1})
        assert ctx.flush(60) and state() == before


def test_idle_forked_children_start_nothing_and_export_nothing(script, column, receiver):
    child = script(f"""
        import os, sys, threading, time, otel_ml
        with otel_ml.init(send_to="{receiver.url}", sample_interval_s=0.05) as ctx:
            ctx.report({{"loss": 1}})
            for _ in range(4):
                if os.fork() == 0:
                    time.sleep(0.4)
                    os.write(1, b"%d" % threading.active_count())
                    sys.exit(5)
            for _ in range(4):
                os.wait()
    """)
    assert child.communicate()[0] == "1111"
    for archive in (None, receiver.folder):
        assert column("metrics", "value", archive=archive) == [1]
        assert column("attempts", "status", archive=archive) == ["finished"]
    assert len({path.parent for path in otel_ml._base.settings.directory(None).rglob("*.gz")}) == 1


def test_children_that_report_under_load_are_recorded_and_shipped(script, receiver):
    child = script(f"""
        import multiprocessing, threading, otel_ml
        def forked(name):
            for step in range(200):
                ctx.report({{name: step}}, step=step)
        def spawned():
            other = otel_ml.init(trial="spawned", send_to="{receiver.url}", close_timeout_s=60)
            other.report({{"spawned": 1}})
        if __name__ == "__main__":
            with otel_ml.init(trial="t", send_to="{receiver.url}", close_timeout_s=60) as ctx:
                burst = lambda: [ctx.report({{"parent": n}}) for n in range(50_000)]
                load = threading.Thread(target=burst)
                load.start()
                fork, spawn = map(multiprocessing.get_context, ("fork", "spawn"))
                children = [fork.Process(target=forked, args=(f"c{{n}}",)) for n in range(6)]
                children.append(spawn.Process(target=spawned))
                [child.start() for child in children]
                [child.join() for child in (*children, load)]
                print([child.exitcode for child in children])
    """)
    assert child.communicate()[0] == f"{[0] * 7}\n"

    for archive in map(otel_ml.read, (None, receiver.folder)):
        counts = {row["name"]: row["count"] for row in archive.summary().to_pylist()}
        assert counts == {"parent": 50_000, "spawned": 1, **{f"c{n}": 200 for n in range(6)}}
        assert archive.attempts()["status"].to_pylist() == ["finished"] * 2


def test_a_pools_trials_and_its_workers_threads_lose_nothing(script, column):
    child = script("""
        import multiprocessing, otel_ml
        from concurrent.futures import ThreadPoolExecutor
        def work(n):
            with ctx.span("part"):
                ctx.report({"x": n})
        def job(number):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(work, range(4)))
            with ctx.trial(f"job{number}") as trial:
                trial.report({"y": number})
            ctx.flush(60)
        with otel_ml.init() as ctx, multiprocessing.get_context("fork").Pool(3) as pool:
            pool.map(job, range(6))
    """)
    assert child.wait() == 0
    assert sorted(column("metrics", "value", "y")) == list(range(6))
    assert len(column("metrics", "value", "x")) == column("spans", "name").count("part") == 24
