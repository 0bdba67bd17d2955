"""Samples of the training thread."""

import concurrent.futures
import gc
import inspect
import os
import queue
import random
import sys
import threading
import time
import weakref

import pytest

import otel_ml
from otel_ml._collect.stacks import collector, threads
from otel_ml._collect.stacks.frames import StackReader
from otel_ml._record.session import Options, Session
from support import wait_for
from support.stacks import function_of, rows


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(collector, "WINDOW_MS", 100)
    monkeypatch.setattr(threads, "SEARCH_INTERVAL_S", 0.05)
    monkeypatch.setenv("OTEL_ML_SAMPLE_INTERVAL_S", "0")


def sampled_in(function, **where):
    return [row for row in rows("sample", **where) if function_of(row) == function]


def stay_until_sampled(count=2):
    """Until the archive has this many samples from inside the calling function."""
    name = sys._getframe(1).f_code.co_name
    wait_for(lambda: sum(f" in {name}\n" in row["stack"] for row in rows("sample")) >= count)


def test_samples_have_the_line_the_step_and_all_of_the_time():
    def load():
        time.sleep(0.5)

    began = time.monotonic()
    with otel_ml.init("exp", "a") as ctx:
        load()
        ctx.report({"loss": 1.0}, step=41)
        load()
    elapsed_s = time.monotonic() - began

    samples = sampled_in("load")
    assert {row["step"] for row in samples} == {None, 42}
    assert {(row["trial"], row["attempt"], row["rank"], row["thread"]) for row in samples} == {
        ("a", 1, 0, "MainThread")
    }
    line = inspect.getsourcelines(load)[1] + 1
    assert samples[0]["code"].endswith(f"test_stacks.py:{line} in load")
    assert samples[0]["stack"].endswith(f"\n{samples[0]['code']}")
    every = rows("sample")
    total_s = sum(row["seconds"] for row in every)
    span_s = (every[-1]["time"] - every[0]["time"]).total_seconds() + every[0]["seconds"]
    assert total_s == pytest.approx(span_s, abs=0.02) and total_s <= elapsed_s
    (attempt,) = otel_ml.read().attempts().to_pylist()
    assert attempt["last_seen"] == attempt["end"]
    assert [name for name in otel_ml.read().events()["name"].to_pylist() if "stack" in name] == []


def test_the_last_window_is_written_at_close(monkeypatch):
    monkeypatch.setattr(collector, "WINDOW_MS", 10**9)
    with otel_ml.init() as ctx:
        time.sleep(0.5)

    assert sampled_in("test_the_last_window_is_written_at_close")
    assert ctx.stats()["dropped"] == {} and ctx.stats()["reported"] == 0
    assert [one for one in threading.enumerate() if one.name == "otel_ml-stack-sampler"] == []


def test_each_trial_has_its_own_samples():
    def first():
        stay_until_sampled()

    def second():
        stay_until_sampled()

    with otel_ml.init(trial="sweep") as ctx:
        for work in (first, second):
            with ctx.trial(work.__name__):
                work()

    for trial, other in (("first", "second"), ("second", "first")):
        stacks = "".join(row["stack"] for row in rows("sample", trial=trial))
        assert f" in {trial}\n" in stacks and f" in {other}\n" not in stacks


def in_a_thread(work):
    thread = threading.Thread(target=work, name="trainer_0")
    thread.start()
    thread.join()


def in_a_pool(work):
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="trainer") as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("run", [in_a_thread, in_a_pool])
def test_the_thread_that_works_is_sampled_while_the_main_one_waits_for_it(run):
    def train():
        def has_been_sampled():
            ctx.report({"loss": 1.0})
            return any(row["thread"] == "trainer_0" for row in rows("sample"))

        wait_for(has_been_sampled)

    def afterwards():
        stay_until_sampled()

    idle = threading.Event()
    threading.Thread(target=lambda: idle.wait(), daemon=True).start()
    with otel_ml.init() as ctx:
        run(train)
        afterwards()
    idle.set()

    assert {row["thread"] for row in rows("sample")} == {"MainThread", "trainer_0"}
    assert rows("sample")[-1]["thread"] == "MainThread"


def test_the_thread_that_works_is_found_after_the_one_that_called_init_has_gone():
    opened = []
    in_a_thread(lambda: opened.append(otel_ml.init()))
    with opened[0]:
        wait_for(lambda: any(row["thread"] == "MainThread" for row in rows("sample")))


@pytest.mark.parametrize("kind", ["queue", "event"])
def test_a_loop_that_waits_for_a_helper_is_still_the_one_sampled(kind):
    batches, ready = queue.Queue(), threading.Event()

    def prefetch():
        wait_for(lambda: len(sampled_in("next_batch")) >= 12, pause_s=0.01)
        batches.put(1)
        ready.set()

    def next_batch():
        batches.get() if kind == "queue" else ready.wait()

    with otel_ml.init() as ctx:
        ctx.report({"loss": 1.0})
        threading.Thread(target=prefetch, daemon=True).start()
        next_batch()

    assert {row["thread"] for row in rows("sample")} == {"MainThread"}


def test_a_deep_recursion_keeps_its_outermost_and_innermost_frames():
    def descend(depth):
        return descend(depth - 1) if depth else stay_until_sampled()

    with otel_ml.init():
        descend(400)

    lines = max((row["stack"].split("\n") for row in rows("sample")), key=len)
    assert len(lines) == 256 and lines.count("<left out>:0 in ...") == 1
    assert any(line.endswith("in stay_until_sampled") for line in lines[65:])


def test_sampling_keeps_nothing_alive_and_leaves_the_seeded_sequence_alone():
    class Batch:
        pass

    scope = {"stay": stay_until_sampled}
    exec(compile("def step(batch):\n    stay()", "/models/odd\udcff.py", "exec"), scope)
    step, batch = scope.pop("step"), Batch()
    references = [weakref.ref(batch), weakref.ref(step.__code__)]
    random.seed(3)
    state = random.getstate()
    with otel_ml.init():
        step(batch)
        del step, batch
        assert references[0]() is None
        wait_for(lambda: references[1]() is None)

    assert random.getstate() == state
    assert any("/models/odd\\udcff.py:2 in step\n" in row["stack"] for row in rows("sample"))


def test_code_that_takes_the_place_of_dead_code_is_not_mistaken_for_it():
    reader = StackReader()
    for number in range(200):
        scope = {"read": lambda: reader.stack_of(threading.get_ident())}
        exec(compile("found = read()", f"cell{number}.py", "exec"), scope)

        assert [line.file for line in scope["found"] if "cell" in line.file][-1:] == [
            f"cell{number}.py"
        ]


def test_no_thread_sees_or_loses_a_setting_of_the_collector(script):
    child = script(
        """
        import gc, sys, threading
        from otel_ml._collect.stacks.frames import StackReader

        sys.setswitchinterval(1e-6)
        gc.set_threshold(1)
        reads, main = [], threading.get_ident()

        def sample():
            reader = StackReader()
            while len(reads) < 5000:
                reads.append(reader.stack_of(main))

        def change():
            # Freeing this in `sys._current_frames()` takes the lock that the call holds.
            cycle = [threading.local()]
            cycle.append(cycle)
            assert gc.isenabled()
            gc.disable()
            for _ in range(20):
                assert not gc.isenabled()
            gc.enable()

        threading.Thread(target=sample, daemon=True).start()
        while len(reads) < 5000:
            change()
        print(sum(stack[-1].function == "change" for stack in reads) > 0)
        """
    )

    assert child.communicate(timeout=120) == ("True\n", "")


def test_an_audit_hook_that_refuses_costs_the_samples_and_leaves_collection_on(script):
    child = script(
        """
        import gc, sys, time, otel_ml

        def refuse(event, arguments):
            if event == "sys._current_frames":
                raise PermissionError("not here")

        sys.addaudithook(refuse)
        with otel_ml.init() as ctx:
            while not ctx.stats()["errors"]:
                time.sleep(0.05)
        print(gc.isenabled(), gc.callbacks, ctx.stats()["errors"])
        """
    )

    said = "True [] ['Sampling stacks failed: PermissionError: not here']\n"
    assert child.communicate()[0] == said


def test_a_package_that_is_run_with_dash_m_is_the_users_own_wherever_it_is(script, tmp_path):
    installed = tmp_path / "lib/site-packages"
    for name, source in {
        "llama/__init__.py": "",
        "llama/train.py": "import otel_ml, slow\nwith otel_ml.init():\n    slow.wait()",
        "slow.py": "import time\ndef wait():\n    time.sleep(0.5)",
    }.items():
        (installed / name).parent.mkdir(parents=True, exist_ok=True)
        (installed / name).write_text(source)
    source = "import os, sys; os.execv(sys.executable, [sys.executable, '-m', 'llama.train'])"
    path = os.pathsep.join([str(installed), *sys.path])

    assert script(source, env={"PYTHONPATH": path}).wait() == 0
    assert {
        row["code"] for row in rows("sample") if row["stack"].endswith("slow.py:3 in wait")
    } == {"llama/train.py:3 in <module>"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_callbacks_are_gone_after_close_and_in_a_forked_child():
    before = list(gc.callbacks)
    with otel_ml.init():
        assert gc.callbacks != before
        if (child := os.fork()) == 0:
            os._exit(gc.callbacks != before)
        assert os.waitpid(child, 0)[1] == 0

    assert gc.callbacks == before


def test_stacks_can_be_had_without_pauses_and_both_be_switched_off():
    with otel_ml.init(trial="stacks", capture="stacks"):
        gc.collect()
        wait_for(lambda: rows("sample"))
    with otel_ml.init(trial="neither", capture="-stacks,-gc"):
        gc.collect()
        assert "otel_ml-stack-sampler" not in [one.name for one in threading.enumerate()]

    assert rows("gc") == [] and otel_ml.read().stacks(trial="neither").num_rows == 0


def test_a_session_that_records_for_others_samples_nothing(tmp_path):
    session = Session(Options("exp", tmp_path, capture=frozenset({"stacks", "gc"})))
    session.add(collector.StackCollector(session, on_stall=pytest.fail))
    before = threading.active_count(), list(gc.callbacks)
    session.collect(None)
    after = threading.active_count(), list(gc.callbacks)
    session.close()

    assert after[0] <= before[0] and after[1] == before[1]
