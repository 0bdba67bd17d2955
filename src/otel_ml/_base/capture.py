"""What is recorded without being reported, and how users choose among it."""

from collections.abc import Iterable
from typing import Any

from otel_ml._base import settings
from otel_ml._base.errors import ConfigError

NAMES = ("stacks", "gc", "provenance", "diff", "console", "exits", "phases", "trackers")

EVERYTHING = frozenset(NAMES)
NOTHING = frozenset[str]()
# These neither change how the process prints nor touch another library.
UNOBTRUSIVE = frozenset({"stacks", "gc", "provenance"})

_GROUPS = {"all": EVERYTHING, "none": NOTHING, "default": UNOBTRUSIVE}


def choose(given: Any, default: frozenset[str]) -> frozenset[str]:
    """Reads `capture`: names in a list or with commas between them, where `-NAME` leaves one out.

    A choice that begins by leaving something out starts from `default`.
    """
    value = settings.setting("capture", given)
    if value is None:
        return default
    if isinstance(value, bool):
        return EVERYTHING if value else NOTHING
    entries = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    words = [word for entry in entries for word in str(entry).lower().replace(",", " ").split()]
    chosen = default if words and words[0].startswith("-") else NOTHING
    for word in words:
        name = word.removeprefix("-")
        if name not in NAMES and name not in _GROUPS:
            raise ConfigError(
                f"capture (or OTEL_ML_CAPTURE) has no {name!r:.40}. Choose among "
                f"{', '.join([*NAMES, *_GROUPS])}, and leave one out with a minus: all,-console."
            )
        meant = _GROUPS.get(name, frozenset({name}))
        chosen = chosen - meant if word.startswith("-") else chosen | meant
    return chosen
