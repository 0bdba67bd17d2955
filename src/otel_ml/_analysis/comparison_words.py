"""A comparison of two trials, in the words and tables that `diff` and the page both show."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from otel_ml._analysis.finding import count, length

Row = dict[str, Any]

MAX_CHARS = 200
_MAX_ROWS, _MAX_CHANGES, _MAX_PATCH_LINES = 20, 5, 6
_DIRECTIONS = {"min": " ↓", "max": " ↑"}
_NOISE = "within noise"
_TITLES = {
    "params": "Parameters",
    "code": "Code",
    "packages": "Packages",
    "environment": "Variables",
    "hardware": "Hardware",
}
_ACTIVITIES = {
    "start_up": "compiling or importing",
    "checkpoint": "saving",
    "validation": "validation",
    "input": "input",
    "wait": "waiting for other ranks",
    "backward": "backward pass",
    "model": "forward pass",
}


class SideName(NamedTuple):
    side: str
    name: str
    status: str


class Remark(NamedTuple):
    """Without text, a gap. The tone is "strong", "good", "bad", "faint" or "code"."""

    text: str = ""
    tone: str = ""


class FigureGrid(NamedTuple):
    """Figures lie between a name and a note. Those that are not text are values of a metric."""

    header: list[str]
    rows: list[list[Any]]


class SetupHeading(NamedTuple):
    title: str
    text: str


class SetupChange(NamedTuple):
    name: str
    a: str
    b: str


ComparisonBlock = SideName | Remark | FigureGrid | SetupHeading | SetupChange


def blocks(compared: Row) -> Iterator[ComparisonBlock]:
    for side in "ab":
        about = compared[side]
        attempt = f", attempt {about['attempt']}" if about["attempts"] > 1 else ""
        attempt += f" of {about['attempts']}" if about["attempts"] > about["attempt"] else ""
        name = f"{about['experiment']}/{about['shown_name']}{attempt}"
        yield SideName(side.upper(), name, about["status"])
    yield from _speed(compared)
    yield from _results(compared["results"])
    yield Remark()
    for section, title in _TITLES.items():
        yield from _setup(section, title, compared[section])


def _speed(compared: Row) -> Iterator[ComparisonBlock]:
    yield Remark()
    if (step := compared["step"]) is None:
        yield Remark(f"Step times cannot be compared. {compared['step_problem']}")
        return
    times = f"{length(step['a_s'])} in A, {length(step['b_s'])} in B"
    percent, noise = step["change_percent"], f"±{100 * step['noise_s'] / step['a_s']:.1f}%"
    if step["is_within_noise"]:
        yield Remark(f"A step takes {times}: {percent:+.1f}% is {_NOISE} ({noise}).", "strong")
    else:
        word, tone = ("slower", "bad") if percent > 0 else ("faster", "good")
        yield Remark(f"B is {abs(percent):.1f}% {word} ({noise}). A step takes {times}.", tone)
    for side in "ab":
        yield Remark(_basis(side.upper(), step[side]), "faint")
    if ranks := step["ranks"]:
        listed = ", ".join(map(str, ranks[:_MAX_ROWS])) + (", …" if ranks[_MAX_ROWS:] else "")
        which = f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"
        yield Remark(f"Phases and lines are those of {which}: the other ranks wait more.")
    yield Remark()
    if phases := compared["phases"]:
        yield _times("Phase", [(one["name"], one) for one in phases])
    else:
        yield Remark(
            "Phases are not recorded in A or B. They need PyTorch under `otel-ml run`, or timers."
        )
    yield Remark()
    yield from _code(compared["lines"])


def _basis(side: str, basis: Row) -> str:
    said = f"{side}: {count(basis['steps'], 'step')}"
    said += f", after {basis['warm_up_steps']:,} of warm-up"
    if basis["left_out_s"] >= 0.01:
        said += f", without {length(basis['left_out_s'])} around validation, saving and pauses"
    return f"{said}."


def _code(found: Row) -> Iterator[ComparisonBlock]:
    if (changes := found["changes"]) is None:
        samples = found["samples"]
        if lacking := [side for side in samples if not samples[side]]:
            yield Remark(f"Lines: stacks are not recorded in {_sides(lacking)}.")
        else:
            yield Remark("Lines: there are too few samples of stacks. Run for longer.")
    elif not changes:
        yield Remark(f"Lines: every difference is {_NOISE}.")
    else:
        greatest = sorted(changes, key=lambda one: -abs(one["change_s"]))[:_MAX_CHANGES]
        yield _times("Line", [(_place(one), one) for one in changes if one in greatest])
        yield from _more(len(changes) - _MAX_CHANGES)


def _place(change: Row) -> str:
    notes = [_ACTIVITIES.get(change["activity"])]
    notes.append("A's line" if change["code"] and change["code_of"] == "a" else None)
    said = ", ".join(filter(None, notes))
    return (change["code"] or "a library") + (f" ({said})" if said else "")


def _times(title: str, rows: Sequence[tuple[str, Row]]) -> FigureGrid:
    body = []
    for name, row in rows:
        times = ["-" if row[key] is None else length(row[key]) for key in ("a_s", "b_s")]
        if (change_s := row["change_s"]) is None:
            change, note = "", f"not recorded in {'A' if row['a_s'] is None else 'B'}"
        else:
            change = ("+" if change_s >= 0 else "-") + length(round(abs(change_s), 5))
            note = _NOISE if row["is_within_noise"] else ""
        body.append([name, *times, change, note])
    return FigureGrid([title, "A", "B", "Change", ""], body)


def _results(results: Sequence[Row]) -> Iterator[ComparisonBlock]:
    yield Remark()
    if not results:
        yield Remark("Results are not recorded in A or B.")
        return
    body = [
        [
            row["name"] + _DIRECTIONS.get(row["mode"], ""),
            *(row[side] and row[side]["last"] for side in "ab"),
            *(row[side] and row[side]["best"] for side in "ab"),
            _verdict(row),
        ]
        for row in results[:_MAX_ROWS]
    ]
    header = ["Result", "A last", "B last", "A best", "B best", ""]
    yield FigureGrid(header, body)
    yield from _more(len(results) - _MAX_ROWS)


def _verdict(result: Row) -> str:
    if lacking := [side for side in "ab" if result[side] is None]:
        return f"not recorded in {_sides(lacking)}"
    said = []
    if result["change"] == 0:
        said.append("same")
    elif result["is_within_noise"]:
        said.append(_NOISE)
    elif result["better"]:
        said.append(f"B ends {'better' if result['better'] == 'b' else 'worse'}")
    if (in_a := result["a"]["last_step"]) != (in_b := result["b"]["last_step"]):
        said.append(f"at steps {in_a:,} and {in_b:,}")
    return ", ".join(said)


def _setup(section: str, title: str, found: Row) -> Iterator[ComparisonBlock]:
    different, same, unknown = found["different"], found["same"], found["not_recorded"]
    if section in unknown and not (different or same):
        yield SetupHeading(title, f"not recorded in {_sides(unknown[section])}")
        return
    said = []
    if not (different or unknown):
        said.append("same")
    elif same and section == "code":
        said.append(f"same {' and '.join(same)}")
    elif section != "code":
        counts = ((len(different), "different"), (len(same), "the same"))
        said.append(", ".join(f"{n:,} {word}" for n, word in counts if n))
    for sides in (["a"], ["b"], ["a", "b"]):
        if names := [name for name in unknown if unknown[name] == sides]:
            said.append(f"not recorded in {_sides(sides)}: {', '.join(names)}")
    yield SetupHeading(title, "; ".join(said))
    for one in different[:_MAX_ROWS]:
        yield from _difference(section, one)
    yield from _more(len(different) - _MAX_ROWS)


def _difference(section: str, one: Row) -> Iterator[ComparisonBlock]:
    name = one["name"]
    if section != "code":
        a, b = (_value(one, side, quoted=section == "params") for side in "ab")
        yield SetupChange(name, a, b)
    elif isinstance(one["a"], dict):
        yield from (Remark(line, "code") for line in _patches(one["a"], one["b"]))
    elif name == "commit":
        yield SetupChange(name, one["a"][:12], one["b"][:12])
    else:
        yield from (Remark(f"  {name} of {side.upper()}: {one[side]}", "code") for side in "ab")


def _value(one: Row, side: str, *, quoted: bool) -> str:
    """Not rounded, and with text told from numbers: two that differ must not look alike."""
    if side not in one:
        return "(absent)"
    return json.dumps(one[side], ensure_ascii=False) if quoted else str(one[side])


def _patches(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    """A file's lines are None where they were not recorded."""
    paths = [path for path in sorted(a | b) if a.get(path, ()) != b.get(path, ())]
    for path in paths[:_MAX_CHANGES]:
        for side, own, other in (("A", a, b), ("B", b, a)):
            if path not in own:
                continue
            yield f"  uncommitted in {side}: {path}"
            shared = set(other.get(path) or ())
            only = [line for line in own[path] or () if line not in shared]
            yield from (f"    {line[:MAX_CHARS].expandtabs()}" for line in only[:_MAX_PATCH_LINES])
            if len(only) > _MAX_PATCH_LINES:
                yield f"    … and {count(len(only) - _MAX_PATCH_LINES, 'more line')}"
    if len(paths) > _MAX_CHANGES:
        yield f"  And {count(len(paths) - _MAX_CHANGES, 'more file')}: see --json."


def _more(amount: int) -> Iterator[ComparisonBlock]:
    if amount > 0:
        yield Remark(f"  And {amount:,} more: see --json.", "faint")


def _sides(sides: Sequence[str]) -> str:
    return " or ".join(side.upper() for side in sides)
