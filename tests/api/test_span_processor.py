"""Other libraries' spans on their way into the archive."""

import json
import threading
import time

import pytest
from opentelemetry import context, trace
from opentelemetry.sdk.trace import sampling

import otel_ml
from otel_ml.integrations.otel import OtelMLSpanProcessor
from support.released import released_source  # noqa: F401
from support.traces import HEADER, UsersTracer, ids, parents, stored_spans


@pytest.fixture(autouse=True)
def quiet(own_folder_and_environment, monkeypatch):
    monkeypatch.setenv("OTEL_ML_CAPTURE", "none")
    monkeypatch.setenv("OTEL_ML_SAMPLE_INTERVAL_S", "0")
    monkeypatch.setenv("OTEL_ML_CLOSE_TIMEOUT_S", "90")


@pytest.fixture
def tracer():
    return UsersTracer(OtelMLSpanProcessor())


def test_a_span_keeps_its_ids_times_attributes_and_error(tracer):
    tracer.mark("before")
    with otel_ml.init("e", "t", rank=1, world_size=2, strict=True):
        given = {"sizes": [1, 2], "api_key": "hunter2", "otel_ml.trial": "other", "odd": "\ud800"}
        with pytest.raises(OSError), tracer.span("root", attributes=given) as root:
            with tracer.span("child") as child:
                child.set_status(trace.StatusCode.ERROR, "timed out")
            raise OSError("no http://me:hunter2@host/")
    tracer.mark("after")

    spans = stored_spans()
    row, attributes = spans["root"], json.loads(spans["root"]["attributes"])
    assert parents() == {"trial": None, "root": None, "child": "root"}
    assert (row["trial"], row["rank"], row["trace_id"], row["span_id"]) == ("t", 1, *ids(root))
    assert row["duration_s"] == pytest.approx((root.end_time - root.start_time) / 1e9, abs=1e-5)
    assert (attributes["sizes"], attributes["otel_ml.scope"]) == ([1, 2], "library")
    assert row["error"].startswith("OSError: no http") and "hunter2" not in str(row)
    assert "timed out" in spans["child"]["error"]


def test_a_span_goes_to_the_trial_that_it_belongs_to(tracer):
    with otel_ml.init("e", "first") as first, first.trial("second"):
        UsersTracer(OtelMLSpanProcessor(first)).mark("given")
        tracer.mark("newest")
        with first.span("around"):
            tracer.mark("nested")

    trials = [stored_spans()[name]["trial"] for name in ("given", "newest", "nested")]
    assert trials == ["first", "second", "first"]


def test_a_span_that_is_not_sampled_is_left_out():
    sampler = sampling.StaticSampler(sampling.Decision.RECORD_ONLY)
    with otel_ml.init(strict=True):
        UsersTracer(OtelMLSpanProcessor(), sampler=sampler).mark("counted, but not exported")

    assert list(stored_spans()) == ["trial"]


def test_something_else_than_a_context_is_refused(tracer):
    with pytest.raises(otel_ml.ConfigError, match="add_span_processor"):
        OtelMLSpanProcessor(tracer.provider)


def test_a_span_with_wrong_times_costs_no_other(tracer, said):
    now = time.time_ns()
    wrong = [
        (-1, now),
        (now, now + 10**15),
        (now / 1e9, now / 1e9),
        (float("nan"), now),
        ("x", now),
    ]
    with otel_ml.init() as ctx:
        for start, end in wrong:
            tracer.start("wrong", start_time=start).end(end)
        tracer.start("start-up", start_time=now - 6e11).end(now - 10**9)
        tracer.start("backwards", start_time=2**70).end()

    assert set(stored_spans()) == {"trial", "start-up", "backwards"}
    assert ctx.stats()["dropped"] == {"other_records": len(wrong)}
    assert len(said("within the last day")) == 1


def test_a_flood_neither_waits_nor_takes_the_room_of_reports(tracer, said):
    # While this lock is held, nothing leaves the queue.
    with otel_ml.init(queue_size=1000) as ctx, ctx._session._journals.recorder._gatherer._lock:
        for _ in range(300):
            tracer.mark("flood")
        for step in range(800):
            ctx.report({"loss": 1.0}, step=step)

    kept = otel_ml.read().spans()["name"].to_pylist().count("flood")
    assert 0 < kept <= 11
    assert ctx.stats()["dropped"] == {"other_records": 300 - kept}
    assert ctx.stats()["written"] == 800
    assert len(said("Sample fewer")) == 1


def test_sending_spans_makes_no_more_of_them(tracer):
    suppressed = []

    def send(batch):
        suppressed.append(context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY))
        tracer.mark("POST")

    with otel_ml.init(send_to=[send], strict=True) as ctx:
        worker = threading.Thread(target=tracer.mark, args=["theirs"])
        worker.start()
        worker.join()
        assert ctx.flush(90) and ctx.flush(90)

    assert set(suppressed) == {True}
    assert set(stored_spans()) == {"trial", "theirs"}


def test_the_first_release_reads_it_all(tracer, script, released_source):  # noqa: F811
    with otel_ml.init(traceparent=HEADER) as ctx, ctx.span("ours"):
        tracer.mark("theirs")
        ctx.report({"loss": 0.5}, step=0)

    source = """
        import otel_ml
        assert "released" in otel_ml.__file__
        archive = otel_ml.read()
        print(archive.spans()["name"].to_pylist(), archive.metrics()["value"].to_pylist())
        print(archive.trials()["status"].to_pylist(), archive.problems)
    """
    said, errors = script(source, env={"PYTHONPATH": str(released_source)}).communicate()
    assert said == "['trial', 'ours', 'theirs'] [0.5]\n['finished'] []\n", errors


def test_secrets_in_a_name_or_a_bare_query_are_left_out(tracer):
    given = {"url.query": "sig=hunter2&page=3", "noise": "sig=0.5"}
    with otel_ml.init(strict=True):
        tracer.start("GET https://me:hunter2@host/x?token=hunter2", attributes=given).end()

    attributes = json.loads(stored_spans()["GET https://host/x?token=[redacted]"]["attributes"])
    assert (attributes["url.query"], attributes["noise"]) == ("sig=[redacted]&page=3", "sig=0.5")
