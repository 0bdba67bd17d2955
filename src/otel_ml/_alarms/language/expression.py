"""The tree of a condition. `parser.py` builds it, and `docs/guides/alarms.md` gives its meaning."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from otel_ml._model.instruments import SAMPLE_PREFIXES

WINDOW_RANGE_S = (0.001, 30 * 86_400)

_SHARED_PREFIXES = ("cluster.", "otel_ml.dropped", "otel_ml.errors")

# The arguments of each function that reads data. Those that end in ? may be left out.
FUNCTIONS = {
    "last": ("name", "max_age_s?"),
    "min": ("name", "window_s"),
    "max": ("name", "window_s"),
    "mean": ("name", "window_s"),
    "rate": ("name", "window_s"),
    "nonfinite": ("name?",),
    "silent_s": ("name?",),
    "steps_since_min": ("name",),
    "steps_since_max": ("name",),
    "step": (),
    "step_rate": ("window_s",),
    "failed": (),
    "lost": (),
    "ended": (),
}
# The statuses of a trial for which each of these functions is true.
STATUSES = {
    "failed": ("failed",),
    "lost": ("lost",),
    "ended": ("finished", "stopped", "failed", "lost"),
}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Term:
    """A call that reads data. `nonfinite` and `STATUSES` are conditions, and the rest numbers."""

    function: str
    name: str | None = None
    window_s: float | None = None  # For `last`, the maximum age.
    where: tuple[tuple[str, str], ...] = ()  # Attributes of a sample, or `rank`.

    @property
    def is_sample(self) -> bool:
        """Whether it reads a GPU, host or cluster sample rather than a training metric."""
        return (self.name or "").startswith(SAMPLE_PREFIXES)

    @property
    def is_shared(self) -> bool:
        """Whether it reads something of the whole experiment rather than of one trial."""
        return (self.name or "").startswith(_SHARED_PREFIXES)

    @property
    def is_status(self) -> bool:
        return self.function in STATUSES

    @property
    def is_result(self) -> bool:
        """Whether it reads what a trial has reached, which still stands once that has ended."""
        return self.function in ("last", "step") and self.window_s is None and not self.is_sample

    def __str__(self) -> str:
        words = [] if self.name is None else [json.dumps(self.name, ensure_ascii=False)]
        words += [] if self.window_s is None else [f"{self.window_s:.12g}"]
        words += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in self.where]
        return f"{self.function}({', '.join(words)})"


@dataclass(frozen=True)
class Unary:
    operator: Literal["-", "abs"]
    operand: "Node"


@dataclass(frozen=True)
class Arithmetic:
    operator: str  # + - * /
    left: "Node"
    right: "Node"


@dataclass(frozen=True)
class Compare:
    operator: str  # One of COMPARISONS.
    left: "Node"
    right: "Node"


@dataclass(frozen=True)
class Not:
    operand: "Node"


@dataclass(frozen=True)
class Logic:
    operator: str  # and, or
    operands: tuple["Node", ...]


@dataclass(frozen=True)
class Trials:
    """`any_trial(condition)` or `all_trials(condition)`. They do not nest."""

    quantifier: Literal["any", "all"]
    condition: "Node"


Node = Number | Term | Unary | Arithmetic | Compare | Not | Logic | Trials


def walk(node: Node, *, into_trials: bool = True) -> Iterator[Node]:
    """`node` and all that is under it, from left to right."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Unary | Not):
            stack.append(node.operand)
        elif isinstance(node, Arithmetic | Compare):
            stack += (node.right, node.left)
        elif isinstance(node, Logic):
            stack += reversed(node.operands)
        elif isinstance(node, Trials) and into_trials:
            stack.append(node.condition)


def terms(node: Node, *, into_trials: bool = True) -> list[Term]:
    found = (n for n in walk(node, into_trials=into_trials) if isinstance(n, Term))
    return list(dict.fromkeys(found))


def is_per_trial(node: Node) -> bool:
    """Whether each trial has its own verdict. Otherwise the experiment has one."""
    return not all(term.is_shared for term in terms(node, into_trials=False))


def outlives_trial(node: Node) -> bool:
    """Whether a trial is still judged after its end.

    "It has failed", and "its accuracy is poor and the cluster is idle", come true only then.
    """
    outer = terms(node, into_trials=False)
    return is_per_trial(node) and any(term.is_shared or term.is_status for term in outer)


def stands_after_end(node: Node) -> bool:
    """Whether it outlives its trial, and reads of it only what remains after the end."""
    outer = terms(node, into_trials=False)
    own = [term for term in outer if not (term.is_shared or term.is_status)]
    return outlives_trial(node) and all(term.is_result for term in own)


def open_to_veto(node: Node, *, negated: bool = False) -> set[Trials]:
    """The quantifiers in which one trial can keep the alarm from firing."""
    if isinstance(node, Not):
        return open_to_veto(node.operand, negated=not negated)
    if isinstance(node, Logic):
        return {one for part in node.operands for one in open_to_veto(part, negated=negated)}
    return {node} if isinstance(node, Trials) and (node.quantifier == "any") == negated else set()


def is_condition(node: Node) -> bool:
    if isinstance(node, Term):
        return node.function == "nonfinite" or node.is_status
    return isinstance(node, Compare | Not | Logic | Trials)
