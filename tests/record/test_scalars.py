"""Numbers as each library hands them over. `tests/integrations` has torch, JAX and Keras."""

import collections
import dataclasses
import datetime
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import otel_ml

HIDDEN = np.ma.array([3.0, 4.0], mask=True)


@pytest.mark.parametrize(
    "missing",
    [
        HIDDEN.mean(),
        HIDDEN[:1],
        np.ma.array(3, mask=True),
        np.ma.masked_invalid([math.nan]).mean(keepdims=True),
        pd.Series([], dtype="Float64").mean(),
        pd.Series([None], dtype="Int64"),
        pa.scalar(None, pa.float64()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_masked_value_is_nan_and_never_the_best(missing, column):
    with otel_ml.init(strict=True) as ctx:
        for value in (0.5, missing, np.ma.array([0.25, 0.0], mask=[False, True]).mean()):
            ctx.report({"loss": value})

    assert repr(column("metrics", "value")) == "[0.5, nan, 0.25]"
    assert column("summary", "best") == [0.25]


class Subclass(np.ndarray):
    pass


@dataclasses.dataclass
class Mean:
    total: float
    count: int

    def __float__(self):
        return self.total / self.count


@pytest.mark.parametrize(
    "value",
    [
        np.ma.array([2.0]),
        np.array([2.0]).view(Subclass),
        np.array([2.0], object),
        np.array([2.0], ">f8"),
        np.longdouble(2),
        pd.Series([2.0], index=["a"]),
        pd.DataFrame({"a": [2]}),
        pa.scalar(2),
        Mean(6, 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_librarys_scalar_is_a_value_and_a_step(value, column):
    with otel_ml.init(strict=True) as ctx:
        ctx.report({"loss": value}, step=value)

    assert (column("metrics", "value"), column("metrics", "step")) == ([2], [2])


class OnDevice:
    shape, device = (), "<CUDA Device 0>"

    def item(self):
        pytest.fail("That waits for the GPU.")

    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (OnDevice(), "pass float("),
        (np.timedelta64(5, "ms"), "report its seconds"),
        (np.array([5], "m8[ns]"), "report its seconds"),
        (datetime.timedelta(seconds=1), "report its seconds"),
        (np.datetime64(5, "ns"), "must be a number"),
        (pd.Series([1.0, 2.0]), "report its mean"),
        (pa.scalar("2"), "must be a number"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_plain_number_is_named_once_with_the_fix(value, fix, column, said):
    with otel_ml.init() as ctx:
        ctx.report({"odd": value, "fine": 1}, step=value)
        ctx.report({"odd": value, "fine": 1})

    assert column("metrics", "name") == ["fine", "fine"] and column("metrics", "step") == [0, 1]
    assert len(said("'odd'")) == 1 and fix in said("'odd'")[0]


@pytest.mark.parametrize(
    "row",
    [
        pd.Series({"loss": 0.5, "acc": 1}),
        collections.namedtuple("Row", "loss acc")(0.5, 1),
        dataclasses.make_dataclass("Row", ["loss", "acc"])(0.5, 1),
    ],
    ids=["series", "namedtuple", "dataclass"],
)
def test_a_row_of_named_values_is_a_report(row, column):
    with otel_ml.init(strict=True) as ctx:
        ctx.report(row)

    assert (column("metrics", "name"), column("metrics", "value")) == (["loss", "acc"], [0.5, 1])
