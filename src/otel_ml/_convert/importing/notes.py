"""What a reader passed over, in a form that stays short however long the file is."""

import collections
from dataclasses import dataclass, field

from otel_ml._base.secrets import scrub

_MAX_KINDS = 40
_MAX_ITEMS = 5_000
_EXAMPLE_CHARS = 120


def excerpt(line: str) -> str:
    """A line of a log, quoted and cut short."""
    text = scrub(" ".join(line[: 10 * _EXAMPLE_CHARS].split()))
    return repr(text if len(text) <= _EXAMPLE_CHARS else f"{text[:_EXAMPLE_CHARS]}...")


@dataclass
class _Note:
    where: str
    example: str
    count: int = 0
    items: collections.Counter[str] = field(default_factory=collections.Counter)
    shown: dict[str, str] = field(default_factory=dict)

    def text(self, what: str) -> str:
        more = f", and {self.count - 1:,} more" if self.count > 1 else ""
        text = f"{what} ({self.where}{more})" if self.where else what
        if self.example:
            text += f", as in {self.example}"
        # What recurs is most likely a curve, so it comes first.
        items = [self.shown[key] for key, _ in self.items.most_common()]
        if len(items) >= _MAX_ITEMS:
            items.append("and others")
        return f"{text}: {', '.join(items)}" if items else text


class Notes:
    """Each kind of remark once, with the first place that it applies to and a count."""

    def __init__(self) -> None:
        self._found: dict[str, _Note] = {}

    def add(self, what: str, where: str = "", example: str = "") -> None:
        """`example` is the line itself."""
        if what not in self._found and len(self._found) >= _MAX_KINDS:
            self.add_name("there is more to say", where, what, shown=what)
        else:
            self._count(what, where, example)

    def add_name(
        self, what: str, where: str, name: str, example: str = "", *, shown: str = ""
    ) -> None:
        """For a remark that lists every name that it applies to, each as it is first `shown`."""
        note = self._count(what, where, example)
        if name not in note.shown:
            if len(note.shown) >= _MAX_ITEMS:
                return
            note.shown[name] = shown or f"{name!r:.80}"
        note.items[name] += 1

    def lines(self) -> dict[str, str]:
        """Each remark, and the same with its place."""
        return {what: note.text(what) for what, note in self._found.items()}

    def after(self, reason: str) -> str:
        """The reason why a file gave nothing, followed by every remark."""
        return "; ".join([reason, *self.lines().values()])

    def _count(self, what: str, where: str, example: str) -> _Note:
        if (note := self._found.get(what)) is None:
            note = self._found[what] = _Note(where, example and excerpt(example))
        note.count += 1
        return note
