"""A context that is copied, pickled or sent to a worker."""

import copy
import json
import pickle

import pytest

import otel_ml


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda ctx: pickle.loads(pickle.dumps(ctx))]
)
def test_a_copy_in_the_same_process_is_the_same_context(duplicate, column):
    with otel_ml.init(strict=True) as ctx:
        ctx.report({"loss": 1})
        duplicate(ctx).report({"loss": 2})
        ctx.report({"loss": 3})

    assert column("metrics", "step") == [0, 1, 2] and ctx.stats()["written"] == 3


POOLS = {
    "spawn": "multiprocessing.get_context('spawn').Pool(2)",
    "fork": "multiprocessing.get_context('fork').Pool(2)",
    "forkserver": "multiprocessing.get_context('forkserver').Pool(2)",
    "executor": "ProcessPoolExecutor(2, multiprocessing.get_context('spawn'))",
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_pools_workers_record_into_the_trial_and_need_no_flush(script, receiver, column, pool):
    child = script(f"""
        import multiprocessing, otel_ml
        from concurrent.futures import ProcessPoolExecutor

        def work(task):
            ctx, number = task
            with ctx.span("part"):
                ctx.report({{"score": number}}, step=number)
            if number == 3:
                ctx.set_params({{"found": 3}})
                with ctx.trial("fold") as trial:
                    trial.report({{"acc": 1}})

        if __name__ == "__main__":
            with otel_ml.init("e", "t", {{"lr": 1}}, send_to={receiver.url!r}) as ctx:
                with {POOLS[pool]} as pool:
                    list(pool.map(work, [(ctx, number) for number in range(8)]))
                ctx.set_params({{"done": True}})
    """)
    assert child.communicate() == ("", "")

    for archive in (None, receiver.folder):
        assert sorted(column("metrics", "step", "score", archive=archive)) == list(range(8))
        assert column("spans", "name", archive=archive).count("part") == 8
        rows = {row["trial"]: row for row in otel_ml.read(archive).trials().to_pylist()}
        assert [(rows[t]["status"], rows[t]["attempts"]) for t in ("t", "fold")] == [
            ("finished", 1)
        ] * 2
        assert json.loads(rows["t"]["params"]) == {"lr": 1, "found": 3, "done": True}


def test_a_context_that_was_saved_with_a_model_loads_and_changes_nothing(script, column, tmp_path):
    saving = script("""
        import pickle, otel_ml
        with otel_ml.init(trial="t", send_to=[lambda batch: None]) as ctx:
            ctx.report({"loss": 1})
            pickle.dump({"ctx": ctx}, open("model.pickle", "wb"))
    """)
    assert saving.wait() == 0
    files = sorted(tmp_path.glob("otel-ml-data/**/*"))

    loading = script("""
        import pickle, threading
        ctx = pickle.load(open("model.pickle", "rb"))["ctx"]
        ctx.report({"loss": 2})
        ctx.close()
        print(ctx.name, ctx.stats()["dropped"], threading.active_count())
    """)
    output, errors = loading.communicate()

    assert output == "t {'closed': 1} 1\n" and "after close()" in errors
    assert sorted(tmp_path.glob("otel-ml-data/**/*")) == files
    assert column("metrics", "value") == [1]


def test_a_worker_that_cannot_see_the_senders_journal_says_how_to_send_its_own(script, tmp_path):
    with otel_ml.init(directory="data", sample_interval_s=0) as ctx:
        sent = pickle.dumps(ctx).replace(b"/data", b"/else")
        (tmp_path / "sent").write_bytes(sent)
        worker = script("import pickle; pickle.load(open('sent', 'rb')).report({'loss': 1})")
        errors = worker.communicate()[1]

    assert "otel-ml sync" in errors and otel_ml.read("else").metrics().num_rows == 1


def test_a_pickle_holds_no_destination_and_no_parameter():
    with otel_ml.init(params={"note": "private"}, send_to=[lambda batch: None]) as ctx:
        assert b"private" not in pickle.dumps(ctx)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_workers_small_journal_is_rotated_once_the_sender_has_sent_it(script, receiver, method):
    child = script(f"""
        import multiprocessing, random, time, otel_ml

        def work(ctx):
            for step in range(6000):
                ctx.report({{f"m{{i}}": random.random() for i in range(10)}}, step=step)
                time.sleep(0.001)

        if __name__ == "__main__":
            with otel_ml.init(send_to={receiver.url!r}, max_disk_mb=0.35) as ctx:
                with multiprocessing.get_context({method!r}).Pool(1) as pool:
                    pool.apply(work, [ctx])
    """)
    assert child.communicate()[1] == ""

    assert otel_ml.read(receiver.folder).metrics().num_rows == 60_000
    assert otel_ml.read().metrics().num_rows < 60_000


def test_a_pool_that_serves_a_sweep_keeps_nothing_of_closed_trials(script):
    child = script("""
        import multiprocessing, threading, time, otel_ml

        def work(ctx):
            global last
            last = ctx
            ctx.report({"loss": 1})

        def report_late():
            while threading.active_count() > 1:
                time.sleep(0.01)
            last.report({"loss": 2})
            return last.stats()["dropped"]

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for number in range(20):
                    with otel_ml.init(trial=str(number), sample_interval_s=0) as ctx:
                        pool.apply(work, [ctx])
                print(pool.apply_async(report_late).get(60))
    """)
    output, errors = child.communicate()

    assert output == "{'closed': 1}\n" and "after close()" in errors and "sync" not in errors
    assert otel_ml.read().metrics()["value"].to_pylist() == [1] * 20


def test_a_pickle_of_a_trial_that_has_since_ended_adds_nothing(column):
    with otel_ml.init() as ctx:
        with ctx.trial("fold") as trial:
            trial.report({"loss": 1})
            saved = pickle.dumps(trial)
        del trial
        pickle.loads(saved).report({"loss": 99})

    assert column("metrics", "value") == [1]
