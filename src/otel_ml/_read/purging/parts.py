"""Takes a trial out of the parts of a pruned experiment, where they are the only copy."""

from collections.abc import Callable, Iterator

from otel_ml._base.errors import ArchiveError
from otel_ml._format.segment import Position
from otel_ml._model.records import Block, Record, Samples
from otel_ml._model.tracker import Tracker
from otel_ml._read.coverage import FileRead, RecordSet
from otel_ml._read.feed import FileRecords
from otel_ml._read.purging.survey import Survey
from otel_ml._read.stored.part import StoredPart
from otel_ml._read.stored.purge_plan import PurgePlan
from otel_ml._read.stored.replay import Replay
from otel_ml._read.stored.writing import write_part
from otel_ml._read.tail import Tail


def write_replacements(survey: Survey, plan: PurgePlan, tick: Callable[[], None]) -> None:
    """Afterwards, sound parts outside `survey.parts` have all that those keep for other trials.

    `tick` is called every few seconds. Raises ArchiveError, OSError and Unusable.
    """
    inventory = survey.inventory
    going = [part for part in survey.parts if inventory.is_of_record(part)]
    for base in {part.place.base for part in going}:
        own = [part for part in going if part.place.base == base]
        wanted, safe = RecordSet.union(part.coverage.held for part in own), RecordSet()
        for part in inventory.parts:
            # Such as those that an interrupted purge wrote.
            if part.place.base == base and part not in own and part.coverage.held.overlaps(wanted):
                part.check()
                safe.update(part.coverage.held)
        for part in own:
            _replace(part, plan, safe, tick)


def _replace(part: StoredPart, plan: PurgePlan, safe: RecordSet, tick: Callable[[], None]) -> None:
    """Records with no number are left out: their files are never pruned."""
    numbered, met = part.coverage.held.numbered(), RecordSet()
    tracker = Tracker(part.catalogue_state()["runs"])

    def write() -> None:
        for new in tail.close():
            if new.size.records:
                write_part([new], part.source, part.place.base, for_archive=True).check()
        tick()

    def kept() -> Iterator[Record]:
        for piece in Replay(part).slices(numbered):
            for record in piece.records():
                origin, subject = record.origin, record.subject
                if numbered.has(origin.writer, record.seq):
                    met.add(origin.writer, record.seq)
                    trial, run = (subject.trial, subject.run) if subject else (None, None)
                    if not plan.covers(origin.experiment, origin.writer, trial, run):
                        yield _with_exact_times(record, tracker)
            tick()

    tail = Tail(when_full=write)
    tail.read([FileRecords(FileRead(part.key, 0, "", Position(), None), kept(), safe)])
    write()
    if numbered.without(met):
        raise ArchiveError(
            f"Cannot purge, because {part.source.uri}/{part.key} does not give back its records."
        )


def _with_exact_times(record: Record, tracker: Tracker) -> Record:
    """Columns have microseconds, and a run's summary nanoseconds, which durations are made of."""
    if not (isinstance(record, Block | Samples) and record.subject and record.subject.run):
        return record
    run = tracker.trials[record.origin.experiment, record.subject.trial].runs[record.subject.run]

    def exact(time_ns: int, *known: int) -> int:
        return next((one for one in known if one // 1000 * 1000 == time_ns), time_ns)

    if isinstance(record, Samples):
        record.time_ns = exact(record.time_ns, run.seen_ns, run.start_ns)
    else:
        first_ns, last_ns = (run.reports.first_ns, run.reports.last_ns) if run.reports else (0, 0)
        record.times_ns[0] = exact(record.times_ns[0], first_ns, run.start_ns)
        record.times_ns[-1] = exact(record.times_ns[-1], last_ns, run.seen_ns)
    return record
