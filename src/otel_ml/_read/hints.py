"""What to say when a name that was asked for matches nothing."""

from collections.abc import Iterator, Sequence

from otel_ml._base.text import no_such
from otel_ml._model.instruments import INSTRUMENTS
from otel_ml._read.query import Query


def for_missing(query: Query, table: str, names: Sequence[str]) -> Iterator[tuple[str | None, str]]:
    """Each name that `table` lacks, with a hint. The name is None for an experiment or trial."""
    if (query.experiment, query.trial) != (None, None) and not query.periods():
        asked = {"trial": query.trial, "experiment": query.experiment}
        what = " of ".join(f"{kind} {name!r}" for kind, name in asked.items() if name is not None)
        yield None, f"Nothing is recorded for {what}. trials() lists what there is."
        return
    is_sample = table == "samples"
    own, other = query.metric_names, query.sample_names
    if is_sample:
        # It is no mistake to ask for a reading that this machine does not offer.
        own, other, names = other, own, [name for name in names if name not in INSTRUMENTS]
    present = set(own(names)) if names else set()
    for name in names:
        if name in present:
            continue
        if other([name]):
            yield name, f"{name!r} is in {'metrics' if is_sample else 'samples'}(), not {table}()."
        elif known := own():
            yield name, no_such("sample" if is_sample else "metric", name, known)
