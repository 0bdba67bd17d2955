"""Data as it lies in an exported report."""

import json
from collections.abc import Callable
from typing import Any

from otel_ml._base.errors import ArchiveError
from otel_ml._base.health import log


def in_script(value: Any) -> str:
    """JSON that cannot end its element, whatever the names in it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def size(answer: str) -> int:
    """The bytes that an answer takes when it is kept as text. Markup and quotes grow."""
    return len(in_script(answer))


def answer_or_failure(what: str, ask: Callable[..., str], *arguments: object) -> str:
    """If one part of a report cannot be worked out, the report says so in that part's place.

    An archive that cannot be read still raises, because every later part would be missing too.
    """
    try:
        return ask(*arguments)
    except ArchiveError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        log.warning("otel_ml: The report lacks %s: %s", what, reason, exc_info=error)
        return json.dumps({"export_error": f"This could not be worked out: {reason}"})
