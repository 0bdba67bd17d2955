import collections
import decimal
import fractions
import json
import math
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otel_ml
from otel_ml._base import limits


def points(archive=None):
    table = otel_ml.read(archive).metrics()
    return list(zip(*(table[c].to_pylist() for c in ("name", "step", "value")), strict=True))


names = st.text(max_size=12) | st.sampled_from(["loss", "acc", "a/b"])
values = st.floats() | st.integers(-(2**70), 2**70) | st.booleans()
steps = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 5)
reports = st.tuples(st.dictionaries(names, values, max_size=6), steps, st.sampled_from([1, 1, 300]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(reports, max_size=8))
def test_whatever_is_reported_is_read_back_in_order(tmp_path_factory, reports):
    folder, expected = tmp_path_factory.mktemp("property"), []
    with otel_ml.init(directory=folder, sample_interval_s=0, strict=True) as ctx:
        for metrics, step, repeats in reports:
            for _ in range(repeats):
                ctx.report(metrics, step=step)
                expected += [(name, step, float(value)) for name, value in metrics.items()]

    assert repr(points(folder)) == repr(expected)
    assert ctx.stats()["reported"] == ctx.stats()["written"] == len(expected)


@pytest.mark.parametrize(
    ("odd", "group"),
    [({"b": 2, "a": 1}, None), ({"a": 1}, None), ({"a": 1, "c": 2}, None), ({"a": 1, "b": 2}, "g")],
)
def test_one_odd_report_in_a_tight_loop_keeps_its_own_names(odd, group):
    expected = []
    with otel_ml.init() as ctx:
        for step in range(3000):
            values, under = (odd, group) if step % 700 == 50 else ({"a": step, "b": -0.5}, None)
            ctx.report(values, step=step, group=under)
            expected += [(f"{under}/{k}" if under else k, step, v) for k, v in values.items()]

    assert points() == expected


def test_keys_that_cannot_be_compared_cost_nothing():
    with otel_ml.init() as ctx:
        for step in range(200):
            ctx.report({(0, 1) if step % 2 else np.int64(0): step})

    assert [value for _, _, value in points()] == list(range(200))


def test_numbers_of_every_kind_are_kept():
    kinds = {
        "f32": np.float32(1.5),
        "f16": np.float16(2.5),
        "i64": np.int64(7),
        "u8": np.uint8(3),
        "bool": np.bool_(True),
        "0-d": np.array(4.0),
        "1x1": np.ones((1, 1)),
        "fraction": fractions.Fraction(1, 4),
        "decimal": decimal.Decimal("0.5"),
        "huge": 10**400,
    }
    with otel_ml.init(strict=True) as ctx:
        ctx.report(kinds)
        ctx.report({"f32": np.float32(0.25), "huge": 10**400}, step=np.int32(9))

    expected = [1.5, 2.5, 7, 3, 1, 4, 1, 0.25, 0.5, math.inf, 0.25, math.inf]
    assert [value for _, _, value in points()] == expected
    assert points()[-1][1] == 9


@pytest.mark.parametrize(
    "bad", ["text", "1.5", None, [1.0], np.ones(3), np.array("1"), 1j, np.complex64(1), object()]
)
def test_anything_else_is_skipped_with_one_warning_and_its_neighbours_kept(bad, said):
    with otel_ml.init() as ctx:
        for step in range(3):
            ctx.report({"a": 1, "odd": bad, "b": 2}, step=step)

    assert [name for name, _, _ in points()] == ["a", "b"] * 3
    assert len(said("'odd'")) == 1
    assert ctx.stats()["dropped"] == {"bad_value": 3}


def test_misuse_never_raises(said):
    loop = {"fine": 1}
    loop["self"] = loop

    class Hostile(collections.UserDict):
        def __iter__(self):
            raise RuntimeError("no")

    with otel_ml.init() as ctx:
        ctx.report(0.5)
        ctx.report(loop)
        ctx.report({"inner": Hostile(a=1), "ok": 1})
        ctx.report({"x": 1}, step="seven")
        ctx.report({"x": 2}, step=2**80)
        ctx.report({"x": 3}, step=20.0, group=5)
        ctx.report({3: 1, "\ud800": 2, "a/b": 3, "a": {"b": 4}})
    ctx.report({"late": 1})

    assert points() == [
        ("fine", 1, 1), ("ok", 2, 1), ("x", 3, 1), ("x", 4, 2), ("5/x", 20, 3),
        ("3", 21, 1), ("\\ud800", 21, 2), ("a/b", 21, 3),
    ]  # fmt: skip
    assert said("takes a dict") and said("whole number") and said("after close")
    stats = ctx.stats()
    assert stats["reported"] == stats["written"] + sum(stats["dropped"].values())


def test_a_report_is_a_snapshot():
    with otel_ml.init() as ctx:
        ctx.report(flat := {"a": 1.0})
        ctx.report(nested := {"b": {"c": (array := np.ones(1))}})
        flat["a"] = nested["b"]["c"] = array[0] = -1

    assert points() == [("a", 0, 1), ("b/c", 1, 1)]


def test_awkward_names_stay_apart_and_as_typed():
    awkward = [
        "mAP@0.5",
        "timing(s)/gen",
        "val/loss",
        "val_loss",
        "val.loss",
        "Loss",
        "loss",
        "损失",
    ]
    with otel_ml.init() as ctx:
        ctx.report(dict.fromkeys(awkward, 1.0))
        ctx.report({"acc": 1}, group="val")

    assert [name for name, _, _ in points()] == [*awkward, "val/acc"]


def test_the_best_value_is_never_nan_and_direction_is_per_metric():
    with otel_ml.init(modes={"next_token": "max"}) as ctx:
        for value in (0.9, 0.3, math.nan, -math.inf, 0.6):
            ctx.report(
                dict.fromkeys(("val_loss", "next_token", "val/acc"), value) | {"bad": math.nan}
            )

    rows = {row["name"]: row for row in otel_ml.read().summary().to_pylist()}
    best = {name: (row["best"], row["best_step"]) for name, row in rows.items()}
    assert best == {
        "val_loss": (0.3, 1),
        "next_token": (0.9, 0),
        "val/acc": (0.9, 0),
        "bad": (None, None),
    }
    assert (rows["val_loss"]["last"], rows["val_loss"]["nonfinite"]) == (0.6, 2)


def test_non_finite_parameters_come_back_as_strict_json(column):
    otel_ml.init(params={"a": math.inf, "b": -math.inf, "c": math.nan}).close()

    params = json.loads(column("trials", "params")[0], parse_constant=pytest.fail)
    assert params == {"a": "Infinity", "b": "-Infinity", "c": "NaN"}


def test_timers_take_the_step_that_is_under_way_even_after_a_resume():
    with otel_ml.init() as ctx:
        for step in (200, 201):
            with ctx.timer("data"):
                pass
            ctx.report({"loss": 1}, step=step)

    expected = [("time/data", 200), ("loss", 200), ("time/data", 201), ("loss", 201)]
    assert [point[:2] for point in points()] == expected


def test_many_threads_lose_nothing():
    with otel_ml.init(strict=True) as ctx:

        def work(name):
            for step in range(5000):
                ctx.report({name: step}, step=step)

        threads = [threading.Thread(target=work, args=(f"t{n}",)) for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    for n in range(4):
        assert otel_ml.read().metrics(f"t{n}")["value"].to_pylist() == list(range(5000))
    assert ctx.stats()["reported"] == 20_000


def test_limits_refuse_only_what_is_past_them(said, monkeypatch):
    monkeypatch.setattr(limits, "METRIC_NAMES_PER_WRITER", limits.KEYS_PER_REPORT + 3)
    deep = {"v": 1}
    for _ in range(5000):
        deep = {"d": deep}
    with otel_ml.init() as ctx:
        ctx.report({"n" * limits.NAME_CHARS: 1, "n" * (limits.NAME_CHARS + 1): 2, "deep": deep})
        ctx.report({f"k{n}": n for n in range(limits.KEYS_PER_REPORT + 5)})
        ctx.report({f"step{n}": n for n in range(4)})

    assert otel_ml.read().metrics().num_rows == limits.KEYS_PER_REPORT + 3
    assert ctx.stats()["dropped"] == {"bad_name": 8, "bad_value": 1}
    assert said("1024 characters") and said("split it") and said("nest") and said("metric names")
