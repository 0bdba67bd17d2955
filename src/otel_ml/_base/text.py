"""Users' text, as people read it."""

import re

_DIGITS = re.compile(r"[0-9]+")


def natural(name: str) -> str:
    """A sort key that puts `fold-2` before `fold-10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def printable(text: str) -> str:
    """With line breaks and terminal controls as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
