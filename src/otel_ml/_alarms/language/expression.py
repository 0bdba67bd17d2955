"""The language of `when`: its tree and its parser. `docs/alarms.md` gives the meaning."""

import difflib
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, NoReturn

from otel_ml._base.errors import ConfigError
from otel_ml._model.instruments import SAMPLE_PREFIXES

# Together they keep every walk of a tree far from Python's recursion limit.
MAX_TOKENS = 300
MAX_NESTING = 24
MAX_CHARS = 10_000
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
}
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


@dataclass(frozen=True)
class Number:
    value: float


@dataclass(frozen=True)
class Term:
    """A call that reads data. `nonfinite` is a condition, and the others are numbers."""

    function: str
    name: str | None = None
    window_s: float | None = None  # For `last`, the greatest age.
    where: tuple[tuple[str, str], ...] = ()  # Attributes of a sample, or `rank`.

    @property
    def is_sample(self) -> bool:
        """Whether it reads a GPU, host or cluster sample rather than a training metric."""
        return (self.name or "").startswith(SAMPLE_PREFIXES)

    @property
    def is_shared(self) -> bool:
        """Whether it reads something of the whole experiment rather than of one trial."""
        return (self.name or "").startswith(_SHARED_PREFIXES)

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


def parse(text: str) -> Node:
    """The tree of a condition. Raises a ConfigError that points at the mistake."""
    if len(text) > MAX_CHARS:
        raise ConfigError(f"The condition is longer than {MAX_CHARS:,} characters. Split it.")
    return _Parser(text).whole()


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


def stands_after_end(node: Node) -> bool:
    """Whether it reads the cluster, and of its trial only what an end leaves known."""
    outer = list(terms(node, into_trials=False))
    own = [term for term in outer if not term.is_shared]
    return len(own) < len(outer) and all(
        term.function in ("last", "step") and term.window_s is None and not term.is_sample
        for term in own
    )


def is_condition(node: Node) -> bool:
    if isinstance(node, Term):
        return node.function == "nonfinite"
    return isinstance(node, Compare | Not | Logic | Trials)


class _Token(NamedTuple):
    kind: str
    text: str
    at: int


_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<word>[A-Za-z_][A-Za-z0-9_.]*)
    |(?P<text>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
    |(?P<sign><=|>=|==|!=|[-+*/<>(),=])
    |(?P<end>\Z)
    |(?P<stray>.))""",
    re.VERBOSE | re.DOTALL,
)
_STRAYS = {
    "\"'": "This quote is never closed",
    "“”„‘’«»`´": 'Use straight quotes, as in last("loss")',
    "&": "Write 'and'",
    "|": "Write 'or'",
    "!~": "Write 'not', or != to compare",
    "%": "Write a fraction, such as 0.1 for 10%",
    "≤≥≠": "Write <=, >= or !=",
    "−–—": "Write a plain minus sign",
}
_OTHER_CALLS = ("abs", "any_trial", "all_trials")
_SYNONYMS = {"avg": "mean", "any": "any_trial", "all": "all_trials", "isnan": "nonfinite"}


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._position, self._depth, self._in_trials = text, 0, 0, False
        self._tokens: list[_Token] = []
        at = 0
        while not self._tokens or self._tokens[-1].kind != "end":
            match = _TOKEN.match(text, at)
            assert match and match.lastgroup
            kind, at = match.lastgroup, match.end()
            self._tokens.append(token := _Token(kind, match[kind], match.start(kind)))
            if kind == "stray":
                hints = (hint for signs, hint in _STRAYS.items() if token.text in signs)
                self._fail(next(hints, f"{token.text!r} has no meaning here"), token)
            if len(self._tokens) > MAX_TOKENS:
                self._fail("The condition is too long. Split it into several alarms", token)

    def whole(self) -> Node:
        node = self._condition(self._or)
        self._expect("", "Expected 'and', 'or' or the end")
        if not terms(node):
            self._fail('This reads no data. Use a function, as in last("loss") > 10', None)
        return node

    @property
    def _next(self) -> _Token:
        return self._tokens[self._position]

    def _take(self, *texts: str) -> str | None:
        if (token := self._next).text not in texts:
            return None
        self._position += token.kind != "end"
        return token.text

    def _expect(self, text: str, problem: str) -> None:
        if self._take(text) is None:
            token = self._next
            if token.kind == "word" and self._tokens[self._position - 1].kind == "number":
                problem += ". Numbers have no unit, and times are in seconds"
            self._fail(problem, token)

    def _fail(self, problem: str, token: _Token | None) -> NoReturn:
        at = token.at if token else 0
        start = max(0, at - 60)
        shown = "".join(c if c.isprintable() else " " for c in self._text[start : at + 40])
        raise ConfigError(f"{problem} (column {at + 1}):\n    {shown}\n    {' ' * (at - start)}^")

    def _check(self, node: Node, start: _Token, *, condition: bool) -> Node:
        if condition and not is_condition(node):
            self._fail("This is a number. Compare it with something, as in ... > 10", start)
        if is_condition(node) and not condition:
            self._fail("This is true or false, and cannot be used as a number", start)
        return node

    def _condition(self, rule: Callable[[], Node]) -> Node:
        start = self._next
        return self._check(self._nested(rule), start, condition=True)

    def _number(self, rule: Callable[[], Node]) -> Node:
        start = self._next
        return self._check(self._nested(rule), start, condition=False)

    def _nested(self, rule: Callable[[], Node]) -> Node:
        self._depth += 1
        if self._depth > MAX_NESTING:
            self._fail("The condition is nested too deeply", self._next)
        node = rule()
        self._depth -= 1
        return node

    def _or(self) -> Node:
        return self._logic("or", lambda: self._logic("and", self._not))

    def _logic(self, word: str, rule: Callable[[], Node]) -> Node:
        start, operands = self._next, [rule()]
        while self._take(word):
            self._check(operands[0], start, condition=True)
            operands.append(self._condition(rule))
        return Logic(word, tuple(operands)) if operands[1:] else operands[0]

    def _not(self) -> Node:
        if self._take("not"):
            return Not(self._condition(self._not))
        start, left, links = self._next, self._sum(), []
        while operator := self._take(*COMPARISONS):
            self._check(left, start, condition=False)
            links.append(Compare(operator, left, left := self._number(self._sum)))
        if self._next.text == "=":
            self._fail("Compare with ==, <= or >=", self._next)
        return Logic("and", tuple(links)) if links[1:] else links[0] if links else left

    def _sum(self) -> Node:
        return self._chain(("+", "-"), lambda: self._chain(("*", "/"), self._atom))

    def _chain(self, operators: tuple[str, ...], rule: Callable[[], Node]) -> Node:
        start, node = self._next, rule()
        while operator := self._take(*operators):
            self._check(node, start, condition=False)
            node = Arithmetic(operator, node, self._number(rule))
        return node

    def _atom(self) -> Node:
        token = self._next
        if self._take("-"):
            node = self._number(self._atom)
            return Number(-node.value) if isinstance(node, Number) else Unary("-", node)
        if self._take("("):
            node = self._nested(self._or)
            self._expect(")", "Expected a closing )")
            return node
        if token.kind == "number":
            return Number(self._literal())
        if token.kind == "text":
            self._fail('A name goes inside a function, as in last("loss")', token)
        if token.kind != "word" or token.text in ("and", "or", "not"):
            self._fail("Expected a number or a function", token)
        self._position += 1
        return self._call(token)

    def _call(self, word: _Token) -> Node:
        name, known = word.text, (*FUNCTIONS, *_OTHER_CALLS)
        if name.lower() in ("nan", "inf"):
            self._fail("Use nonfinite() to find NaN and infinity", word)
        if name not in known and self._next.text != "(":
            self._fail(f'To read a metric, write last("{name:.60}")', word)
        if name not in known:
            close = difflib.get_close_matches(_SYNONYMS.get(name, name.lower()), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}"
            self._fail(f"There is no function {name:.60}. {hint}", word)
        self._expect("(", f"Expected ( after {name}")
        node: Node
        if name in FUNCTIONS:
            node = self._term(name)
        elif name == "abs":
            node = Unary("abs", self._number(self._or))
        elif self._in_trials:
            self._fail("any_trial and all_trials cannot be nested", word)
        else:
            self._in_trials = True
            node = Trials("any" if name == "any_trial" else "all", self._condition(self._or))
            self._in_trials = False
        self._expect(")", "Expected a closing )")
        return node

    def _term(self, function: str) -> Term:
        wanted = FUNCTIONS[function]
        usage = ", ".join('"name"' if a.startswith("name") else a.rstrip("?") for a in wanted)
        usage = f"Write {function}({usage})"
        given: dict[str, str | float] = {}
        where: dict[str, str] = {}
        first, keys = self._next, [argument.rstrip("?") for argument in wanted]
        while self._next.text != ")" and self._next.kind != "end":
            start, key = self._next, next((key for key in keys if key not in given), None)
            if start.kind == "word" and self._tokens[self._position + 1].text == "=":
                key, self._position = start.text, self._position + 2
            if key is None or key in given or key in where:
                self._fail(usage, start)
            if key in keys:
                given[key] = self._name(usage) if key == "name" else self._seconds(usage)
            elif "name" not in given:
                self._fail(usage, start)
            elif key != "rank" and not str(given["name"]).startswith(SAMPLE_PREFIXES):
                self._fail(f"{usage}. A training metric can be narrowed only by rank=", start)
            elif self._next.kind == "number":
                where[key] = f"{self._literal():.15g}"
            else:
                where[key] = self._name('Expected a value, as in resource="GPU"')
            if not self._take(","):
                break
        if any(argument not in given for argument in wanted if not argument.endswith("?")):
            self._fail(usage, self._next)
        name, seconds = given.pop("name", None), [float(value) for value in given.values()]
        text = None if name is None else str(name)
        term = Term(function, text, seconds[0] if seconds else None, tuple(sorted(where.items())))
        if term.is_shared and function.startswith("steps_since"):
            self._fail("This belongs to no trial, and so has no steps", first)
        return term

    def _name(self, usage: str) -> str:
        if (token := self._next).kind != "text" or len(token.text) == 2:
            self._fail(f"{usage}, with the name in quotes", token)
        self._position += 1
        return re.sub(r"""\\(["'\\])""", r"\1", token.text[1:-1])

    def _seconds(self, usage: str) -> float:
        token, (least, most) = self._next, WINDOW_RANGE_S
        if token.kind != "number" or not least <= (seconds := self._literal()) <= most:
            self._fail(f"{usage}, with a number of seconds from {least} to {most}", token)
        return seconds

    def _literal(self) -> float:
        if not math.isfinite(value := float(self._next.text)):
            self._fail("This number is too large", self._next)
        self._position += 1
        return value
