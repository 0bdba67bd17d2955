"""An alarm as users write it, in Python or in a TOML file."""

import difflib
import numbers
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from otel_ml._alarms.language import actions, expression, idle, parser
from otel_ml._alarms.language.actions import Notice
from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._base.text import decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_NAME_CHARS = 200
MAX_FILE_BYTES = 1 << 20

_REQUIRED_KEYS = ("name", "when")
_KEYS = (*_REQUIRED_KEYS, "for_s", "then", "dry_run", "timeout_s")
# TOML's strings and comments. Each may lack its end, so that no match is ever given up and retried.
_NOT_SYNTAX = re.compile(
    r"""\"{3}(?:[^"\\]+|\\.?|")*?(?:"{3,5}|\Z)|'{3}.*?(?:'{3,5}|\Z)"""
    r"""|"(?:[^"\\\n]+|\\.?)*"?|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)
_KEY_OF_MANY_PARTS = re.compile(r"(?:\.[^.\n=,]*){8}")
_EXAMPLE = "[[alarm]]\nname = \"diverged\"\nwhen = 'nonfinite()'"


@dataclass(frozen=True)
class Alarm:
    """A rule for `init(alarms=...)`, such as `Alarm("nan", "nonfinite()", then=["stop_trial"])`.

    It fires once the condition `when` has held for `for_s` seconds, and runs each action in `then`.
    With `dry_run` it only records what it would do. `timeout_s` limits each action. Raises
    ConfigError. `docs/guides/alarms.md` describes the conditions and the actions.
    """

    name: str
    when: str
    for_s: float = 0
    then: Sequence[str | Sequence[str] | Callable[[Notice], object]] | Callable[..., object] = (
        field(default=(), repr=False, compare=False)
    )
    _: KW_ONLY
    dry_run: bool = False
    timeout_s: float | None = None
    _condition: expression.Node = field(init=False, repr=False, compare=False)
    _actions: tuple[actions.Action, ...] = field(init=False, hash=False)

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.strip() and len(name) <= MAX_NAME_CHARS):
            raise ConfigError(f"An alarm's name is text of 1 to {MAX_NAME_CHARS} characters.")
        if any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in name):
            raise ConfigError(f"Alarm {name!r}: take the control characters out of its name.")
        try:
            self._check()
        except ConfigError as error:
            raise ConfigError(f"Alarm {name!r}: {error}") from None
        if idle.needs_waiting_work_too(self._condition):
            log.warning(
                "Alarm %r asks for waiting work and for cluster.tasks.scheduled under 1, which "
                "counts that work too, so the two never hold together. For work that waits while "
                'nothing runs, write last("cluster.resource.used", resource="CPU") == 0 instead.',
                name,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Parsed again, because the pickle may be from a release with another kind of tree.
        vars(self).update(state)
        self._check()

    def _check(self) -> None:
        if not isinstance(self.when, str):
            raise ConfigError("`when` must be text, such as 'last(\"loss\") > 10'.")
        if not isinstance(self.dry_run, bool):
            raise ConfigError("`dry_run` must be true or false, without quotes.")
        _check_seconds("for_s", self.for_s, minimum=0)
        if self.timeout_s is not None:
            _check_seconds("timeout_s", self.timeout_s, minimum=0.001)
        listed = self.then if isinstance(self.then, list | tuple) else [self.then]
        then = () if self.then is None else tuple(listed)
        object.__setattr__(self, "then", then)
        object.__setattr__(self, "_condition", idle.require_idle_now(parser.parse(self.when)))
        object.__setattr__(self, "_actions", tuple(map(actions.parse, then)))
        stops_trial = any(action.kind == "stop_trial" for action in self._actions)
        if stops_trial and not expression.is_per_trial(self._condition):
            raise ConfigError(
                '"stop_trial" needs a condition about one trial, and this one is about the whole '
                'experiment. Use "stop_experiment", or leave out any_trial and all_trials.'
            )


def condition(alarm: Alarm) -> expression.Node:
    return alarm._condition


def actions_of(alarm: Alarm) -> tuple[actions.Action, ...]:
    return alarm._actions


def gather(given: object) -> list[Alarm]:
    """The alarms in an Alarm, the path of a file, or a list of either. Raises ConfigError."""
    found: list[Alarm] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, Alarm):
            found.append(item)
        elif isinstance(item, str | os.PathLike):
            found += load(item)
        else:
            raise ConfigError(
                "alarms must be an otel_ml.Alarm, the path of a TOML file or a list of them, "
                f"not {type(item).__name__}."
            )
    _check_names(found)
    return found


def load(path: str | os.PathLike[str]) -> list[Alarm]:
    """The alarms in a TOML file. Raises ConfigError."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise ConfigError(
            f"Cannot read the rules in {os.fspath(path)!r:.300}: {why}. Give a TOML file."
        ) from None
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(
                f"It is over {MAX_FILE_BYTES >> 20} MiB, which is too large for a file of rules."
            )
        alarms = _alarms_in(_parse_toml(_decode(data)))
        _check_names(alarms)
    except ConfigError as error:
        raise ConfigError(f"{Path(path)}: {error}") from None
    return alarms


def _check_seconds(key: str, value: Any, *, minimum: float) -> None:
    maximum = expression.WINDOW_RANGE_S[1]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not minimum <= value <= maximum:
        raise ConfigError(
            f"`{key}` must be a number of seconds from {minimum} to {maximum}, unquoted."
        )


def _check_names(alarms: list[Alarm]) -> None:
    seen: set[str] = set()
    for alarm in alarms:
        if alarm.name in seen:
            raise ConfigError(f"Two alarms are named {alarm.name!r}. Rename one.")
        seen.add(alarm.name)


def _decode(data: bytes) -> str:
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        # A guessed encoding would misread a metric's name, and its alarm would never fire.
        line = data.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise ConfigError(f"Line {line} is not {encoding}. Save it as UTF-8.") from None
    text = re.sub(r"(?<!\r)\r+\n|\r", "\n", text)
    # Files joined with `cat` have a BOM in the middle, and DOS tools end one with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", text).rstrip("\x1a")


def _refuse_dotted_keys(text: str) -> None:
    """tomllib's time and memory grow with the square of a key's parts. No key of ours has two."""
    syntax = _NOT_SYNTAX.sub(lambda found: "\n" * found[0].count("\n"), text)
    if found := _KEY_OF_MANY_PARTS.search(syntax):
        line = syntax.count("\n", 0, found.start()) + 1
        raise ConfigError(
            f"Line {line} has too many dots outside quotes. Write each alarm as in:\n{_EXAMPLE}"
        )


def _parse_toml(text: str) -> dict[str, Any]:
    _refuse_dotted_keys(text)
    try:
        return dict(tomllib.loads(text))
    except RecursionError:
        raise ConfigError("Its lists are nested too deeply.") from None
    except ValueError as error:
        # The line itself is not shown, since it may hold a webhook.
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1 if place else -1]
        hint = ""
        if re.search("[“”„‘’]", line):
            hint = " That line has curly quotes: use straight ones."
        elif line.startswith("```"):
            hint = " Take out the lines of backticks."
        elif re.search("[\xa0\u2000-\u200b\u202f\u3000]", line):
            hint = " That line has a non-breaking or invisible space: use a plain one."
        elif re.match(r"""\s*when\s*=\s*(?:[^'"\s]|".*".*"|'.*'.*')""", line):
            hint = " Put a condition in single quotes, as in when = 'last(\"loss\") > 10'."
        elif "\\" in line:
            hint = " Put text that has backslashes in single quotes."
        raise ConfigError(f"It is not valid TOML: {error}.{hint}") from None


def _alarms_in(document: dict[str, Any]) -> list[Alarm]:
    tables = document.pop("alarm", None)
    if document or not isinstance(tables, list) or not tables:
        found = f"{next(iter(document))!r:.60} is not expected" if document else "No alarm is found"
        raise ConfigError(f"{found}. Start each with [[alarm]], as in:\n{_EXAMPLE}")
    alarms = []
    for number, table in enumerate(tables, 1):
        if not isinstance(table, dict):
            raise ConfigError(f"Alarm {number} is not a table. Write each as in:\n{_EXAMPLE}")
        name = table.get("name")
        which = f"Alarm {name!r:.60}" if isinstance(name, str) else f"Alarm {number}"
        for key in table:
            if key not in _KEYS:
                close = difflib.get_close_matches(key.lower(), _KEYS, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"Use: {', '.join(_KEYS)}."
                raise ConfigError(f"{which} has the unknown key {key!r:.60}. {hint}")
        if missing := [key for key in _REQUIRED_KEYS if key not in table]:
            raise ConfigError(f"{which} has no `{missing[0]}`.")
        alarms.append(Alarm(**table))
    return alarms
