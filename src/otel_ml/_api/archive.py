"""`otel_ml.read`: an archive as Arrow tables."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, get_args

import pyarrow as pa

from otel_ml._base import limits, settings
from otel_ml._base.errors import ArchiveError
from otel_ml._base.health import log
from otel_ml._model.media import MediaKind
from otel_ml._read import hints
from otel_ml._read.query import Query
from otel_ml._read.reader import Reader
from otel_ml._read.table_names import TABLES

_Result = TypeVar("_Result")


def read(
    uri: str | os.PathLike[str] | None = None, *, progress: Callable[[int, int], None] | None = None
) -> "Archive":
    """Open recorded data: a folder or `s3://bucket/prefix`, by default where `init()` records.

    >>> otel_ml.read().metrics("loss", experiment="resnet").to_pandas()

    `progress(done, total)` is called as files are read. Raises ArchiveError.
    """
    if uri is None:
        uri = settings.setting("directory", None) or settings.DEFAULT_DIRECTORY
    return Archive(uri, progress)


class Archive:
    """Recorded data, from `otel_ml.read`. Each method returns a `pyarrow.Table`.

    Every call sees what is stored at that moment, so an archive can follow a running job.
    `experiment=` and `trial=` filter any table, and save reading the rest. A trial is one training
    run, and each start or restart of it is an attempt. `docs/guides/reading.md` lists the columns.
    """

    def __init__(
        self, uri: str | os.PathLike[str], progress: Callable[[int, int], None] | None = None
    ) -> None:
        self._reader = Reader(uri, progress)
        self.uri = self._reader.uri
        self._hinted: set[tuple[str | None, ...]] = set()

    def __repr__(self) -> str:
        return f"otel_ml.read({self.uri!r})"

    @property
    def problems(self) -> list[str]:
        """The files read so far that were damaged, each with what is wrong."""
        return self._reader.problems

    def trials(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """A row per trial, with the status, parameters and error of its last attempt."""
        return self._query(experiment, trial, Query.trials)

    def attempts(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """A row per rank of each attempt, with its host and GPUs."""
        return self._query(experiment, trial, Query.attempts)

    def metrics(
        self, *names: str, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """Every stored point of the named metrics, or of all, in the order reported."""
        return self._by_name("metrics", names, experiment, trial)

    def curves(
        self, *names: str, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """`metrics` for plotting: from the lowest rank, without steps that a restart ran again."""
        return self._by_name("curves", names, experiment, trial)

    def wide(
        self,
        *names: str,
        params: bool | Sequence[str] = False,
        experiment: str | None = None,
        trial: str | None = None,
    ) -> pa.Table:
        """`curves` with a row per trial and step, and a column per metric: null if not reported.

        `params` adds columns such as `params.optimizer.lr`: all if True, or else those it names.
        Raises ArchiveError for more than 100 million cells.
        """
        wanted = _checked_params(params)

        def ask(query: Query) -> pa.Table:
            found, notes = query.wide(_checked(names), wanted)
            self._hint(query, hints.for_missing(query, "curves", names))
            self._hint(query, ((note, note) for note in notes))
            return found

        return self._query(experiment, trial, ask)

    def summary(
        self, *names: str, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """A row per curve: its last, lowest, highest and best values. Only `last` can be NaN.

        `mode` and `best` are null unless `init(modes=...)` or the name says which way is better.
        """
        return self._by_name("summary", names, experiment, trial)

    def media(
        self,
        *names: str,
        kind: str | None = None,
        step: int | Iterable[int] | None = None,
        content: bool = False,
        superseded: bool = False,
        experiment: str | None = None,
        trial: str | None = None,
    ) -> pa.Table:
        """A row per histogram, text, table and image of every rank, in the order reported.

        `content=True` adds the bytes of each: UTF-8, JSON for a histogram or a table, or an image's
        file. As in `curves`, steps that a later attempt redid are left out, unless `superseded`.
        """
        if kind is not None and kind not in (kinds := get_args(MediaKind)):
            raise ArchiveError(f"There is no kind {kind!r}. Use one of: {', '.join(kinds)}.")
        steps = None if step is None else _checked_steps(step)

        def ask(query: Query) -> pa.Table:
            found = query.media_list(_checked(names), superseded=superseded)
            self._hint(query, hints.for_missing(query, "media", names))
            found = found if kind is None else found.of_kind(kind)
            found = found if steps is None else found.at_steps(steps)
            return found.table(content=content)

        return self._query(experiment, trial, ask)

    def samples(
        self, *names: str, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """GPU, host, process and cluster readings, by time."""
        return self._by_name("samples", names, experiment, trial)

    def spans(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """The spans that have ended, by start."""
        return self._query(experiment, trial, Query.spans)

    def events(
        self, *names: str, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """Starts, ends, checkpoints, alarms and changes of health, by time."""
        return self._query(experiment, trial, lambda query: query.events(_checked(names)))

    def stacks(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """Stack samples, garbage collection pauses, and dumps of all threads, by time."""
        return self._query(experiment, trial, Query.stacks)

    def logs(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """The lines that each rank printed, by time."""
        return self._query(experiment, trial, Query.logs)

    def findings(self, *, experiment: str | None = None, trial: str | None = None) -> pa.Table:
        """What `otel-ml why` finds: first what ended each trial, then what cost the most time."""
        return self._query(experiment, trial, _findings)

    def goodput(
        self, *, price: float | None = None, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """Where the time went: a row per trial and use of time. `price` is for one GPU-hour."""
        return self._query(experiment, trial, lambda query: _goodput(query, price))

    def sql(
        self, query: str, *, experiment: str | None = None, trial: str | None = None
    ) -> pa.Table:
        """Run DuckDB SQL over tables named like the methods above. Raises ArchiveError."""
        from otel_ml._read import sql

        def run(asked: Query) -> pa.Table:
            analysed: dict[str, sql.Maker] = {
                "findings": _findings,
                "goodput": functools.partial(_goodput, price=None),
            }
            makers = {name: analysed.get(name) or getattr(Query, name) for name in TABLES}
            return sql.run(query, asked, makers)

        return self._query(experiment, trial, run)

    def _by_name(
        self, table: str, names: tuple[str, ...], experiment: str | None, trial: str | None
    ) -> pa.Table:
        """A name that matches nothing is no error, since a running job may yet report it."""

        def ask(query: Query) -> pa.Table:
            found = getattr(query, table)(_checked(names))
            self._hint(query, hints.for_missing(query, table, names))
            return found

        return self._query(experiment, trial, ask)

    def _hint(self, query: Query, by_subject: Iterable[tuple[str | None, str]]) -> None:
        for subject, hint in by_subject:
            if (key := (query.experiment, query.trial, subject)) not in self._hinted:
                self._hinted.add(key)
                log.warning("otel_ml: %s", hint)

    def _query(
        self, experiment: str | None, trial: str | None, ask: Callable[[Query], _Result]
    ) -> _Result:
        experiment, trial = (None if name is None else str(name) for name in (experiment, trial))
        return self._reader.ask(experiment, trial, ask)


def _findings(query: Query) -> pa.Table:
    from otel_ml._analysis import findings

    return findings(query)


def _goodput(query: Query, price: float | None) -> pa.Table:
    from otel_ml._analysis import diagnose

    return diagnose(query).goodput(price)


def _checked(names: tuple[str, ...]) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise ArchiveError('Give each name as an argument of its own: metrics("loss", "acc").')
    return names


def _checked_steps(step: Any) -> list[int]:
    try:
        steps = [operator.index(one) for one in (step if isinstance(step, Iterable) else [step])]
    except TypeError:
        raise ArchiveError("Give a step as a whole number, or several: step=[100, 200].") from None
    return [one for one in steps if one in limits.STEP_RANGE]


def _checked_params(params: object) -> bool | list[str]:
    if isinstance(params, bool):
        return params
    if isinstance(params, Iterable):
        names = [params] if isinstance(params, str) else list(params)
        if all(isinstance(name, str) for name in names):
            return names
    raise ArchiveError('Give params=True for all parameters, or their names: params=["lr"].')
