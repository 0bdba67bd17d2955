"""What the records of one run have told so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from otel_ml._model.life_cycle import Heartbeat, RunEnd, RunStart, error_text
from otel_ml._model.records import Block, Record, RunKey
from otel_ml._model.reports import Reports, has_only_early_timers
from otel_ml._model.run_info import RunInfo

_NO_INFO = RunInfo()
_AFTER_ALL = 2**53  # A sequence number that no writer reaches.


class Outcome(NamedTuple):
    """From a run's end event. `error` has OTel's `exception.*` attributes."""

    time_ns: int
    seq: int
    status: str
    reason: str | None
    error: Mapping[str, Any] | None


@dataclass(eq=False, slots=True)
class Run:
    """One process's part in one attempt. Takes its records in any order."""

    key: RunKey
    writer: str
    writer_host: str
    start_ns: int
    seen_ns: int  # Its last sign of life.
    first_seq: int
    info: RunInfo = _NO_INFO
    info_seq: int | None = None  # None until a start event has come.
    reopened_seq: int = -1
    outcome: Outcome | None = None
    reports: Reports | None = None
    child_params: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def first_seen_in(cls, record: Record, key: RunKey) -> "Run":
        return cls(
            key=key,
            writer=record.origin.writer,
            writer_host=record.origin.host,
            start_ns=record.time_ns,
            seen_ns=record.time_ns,
            first_seq=record.seq,
        )

    @property
    def rank(self) -> int:
        return self.key.rank

    @property
    def host(self) -> str:
        return self.info.host or self.writer_host

    @property
    def has_start(self) -> bool:
        return self.info_seq is not None

    @property
    def end_ns(self) -> int | None:
        return self.outcome.time_ns if self.outcome else None

    @property
    def error(self) -> str | None:
        return error_text(self.outcome.error) if self.outcome else None

    @property
    def traceback(self) -> str | None:
        said = (self.outcome.error or {}).get("exception.stacktrace") if self.outcome else None
        return said if isinstance(said, str) else None

    @property
    def is_imported(self) -> bool:
        return bool(self.info.source)

    @property
    def is_driver(self) -> bool:
        """Whether a Ray driver records it for the trial's workers."""
        return not self.info.is_worker and "storage_path" in self.info.attributes

    @property
    def counts_own_steps(self) -> bool:
        """A Ray worker counts its own steps, and its driver counts iterations."""
        return self.info.is_worker and not self.is_imported

    def observe(self, record: Record) -> bool:
        """Returns whether the record may change how the trial's runs make up attempts."""
        time_ns = record.time_ns
        if time_ns > self.seen_ns:
            self.seen_ns = time_ns
        if record.seq < self.first_seq and record.origin.writer == self.writer:
            self.first_seq = record.seq
        if self.info_seq is None:
            began_ns = record.times_ns[0] if isinstance(record, Block) else time_ns
            self.start_ns = min(self.start_ns, began_ns)
        if isinstance(record, Block):
            if has_only_early_timers(record):
                return False
            self.reports = self.reports or Reports.starting_with(record)
            return self.reports.add(record)
        if isinstance(record, RunStart):
            self._take_start(record)
        elif isinstance(record, RunEnd):
            self._take_end(record)
        else:
            # Evidence also grows with time and steps. One rank's heartbeats are often enough.
            return isinstance(record, Heartbeat) and self.rank == 0
        return True

    def absorb(self, other: "Run") -> None:
        """As if the records behind `other` were observed. It must not be used afterwards."""
        self.seen_ns = max(self.seen_ns, other.seen_ns)
        if other.child_params:
            self._take_child_params(other.child_params)
        if other.reopened_seq >= 0:
            self._reopen(other.reopened_seq)
        if other.info_seq is not None:
            self._take_own_start(
                other.info, other.writer, other.writer_host, other.info_seq, other.start_ns
            )
        elif self.info_seq is None:
            self.start_ns = min(self.start_ns, other.start_ns)
        if other.writer == self.writer:
            self.first_seq = min(self.first_seq, other.first_seq)
        if other.outcome:
            self._take_outcome(other.outcome)
        if self.reports and other.reports:
            self.reports.absorb(other.reports)
        self.reports = self.reports or other.reports

    def _take_start(self, start: RunStart) -> None:
        info, origin = start.info, start.origin
        if info.from_child:
            self._take_child_params(info.params)
            return
        if info.reopened:
            self._reopen(start.seq)
        self._take_own_start(info, origin.writer, origin.host, start.seq, start.time_ns)

    def _take_child_params(self, params: Mapping[str, Any]) -> None:
        self.child_params = {**self.child_params, **params}
        self._take_info(self.info)

    def _reopen(self, seq: int) -> None:
        self.reopened_seq = max(self.reopened_seq, seq)
        if self.outcome and self.outcome.seq <= seq:
            self.outcome = None

    def _take_own_start(
        self, info: RunInfo, writer: str, host: str, seq: int, time_ns: int
    ) -> None:
        if self.info_seq is None:
            if writer != self.writer:  # A forked child's reports came first.
                self.writer, self.writer_host, self.first_seq = writer, host, seq
        elif writer != self.writer:  # A forked child that does not say that it is one.
            self.info = self.info.changed(params={**self.info.params, **info.params})
            return
        elif seq < self.info_seq:
            return
        self.info_seq, self.start_ns = seq, time_ns
        self._take_info(info)

    def _take_info(self, info: RunInfo) -> None:
        if self.child_params:
            info = info.changed(params={**info.params, **self.child_params})
        self.info = info

    def _take_end(self, end: RunEnd) -> None:
        seq = _AFTER_ALL if end.is_observed else end.seq
        self._take_outcome(Outcome(end.time_ns, seq, end.status, end.reason, end.error))

    def _take_outcome(self, outcome: Outcome) -> None:
        if outcome.seq >= (self.outcome.seq if self.outcome else self.reopened_seq):
            self.outcome = outcome

    def state(self) -> dict[str, Any]:
        """In JSON's types."""
        fields = {name: getattr(self, name) for name in self.__slots__}
        return fields | {
            "key": list(self.key),
            "info": self.info.body(),
            "outcome": self.outcome and list(self.outcome),
            "reports": self.reports and self.reports.state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Run":
        run = cls(**state)
        run.key, run.info = RunKey(*state["key"]), RunInfo.from_body(state["info"])
        run.outcome = state["outcome"] and Outcome(*state["outcome"])
        run.reports = state["reports"] and Reports.from_state(state["reports"])
        return run
