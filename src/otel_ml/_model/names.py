"""What the name of a metric says about it."""

import functools
import re

TIMER_PREFIX = "time/"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test"}
_COUNTERS = {"epoch", "step", "global", "trainer", "iter", "iteration"}


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case: `valLoss` and `val/loss` both give `val` and `loss`."""
    return tuple(word.lower() for word in _WORD.findall(name))


def is_timer(name: str) -> bool:
    return name.startswith(TIMER_PREFIX)


def is_held_out(name: str) -> bool:
    """Whether it is measured on data that the model does not train on."""
    return not _HELD_OUT.isdisjoint(words(name))


def is_counter(name: str) -> bool:
    """Whether it only says how far the loop has come, as `epoch` does."""
    return bool(words(name)) and _COUNTERS.issuperset(words(name))
