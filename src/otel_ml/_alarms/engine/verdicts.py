"""A condition's verdict at one moment, and the verdicts that it can have during a block.

Verdicts are bits, so that a set of them is their sum.
"""

import functools
import operator
from collections.abc import Callable, Sequence

from otel_ml._alarms.engine import ranges
from otel_ml._alarms.engine.ranges import Range
from otel_ml._alarms.engine.trackers import Scope
from otel_ml._alarms.language.expression import (
    Arithmetic,
    Compare,
    Logic,
    Node,
    Not,
    Number,
    Term,
    Trials,
    Unary,
)

TRUE, FALSE, UNKNOWN = 1, 2, 4
OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}

Slots = Sequence[Term | Trials]  # What each of a scope's trackers stands for.
Bounds = Sequence[tuple[Range, Range]]

_TESTS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": lambda left, right: left < right or left > right,  # Python's own is true of NaN.
}


def early_sides(sign: str, left: Node, right: Node) -> tuple[bool, bool]:
    """Which sides may be read before their window is covered: more data could only confirm
    that a maximum is above something, or a minimum below it."""
    wanted = {">": ("max", "min"), "<": ("min", "max")}.get(sign[0], ("", ""))
    return (
        isinstance(left, Term) and left.function == wanted[0],
        isinstance(right, Term) and right.function == wanted[1],
    )


def constant(node: Node) -> float:
    """The value of arithmetic that reads no data."""
    return _number(node, ())(Scope())


def judge(node: Node, slots: Slots) -> Callable[[Scope], int]:
    if isinstance(node, Compare):
        return _judge_comparison(node, slots)
    if isinstance(node, Not):
        inner = judge(node.operand, slots)
        return lambda scope: _negated(inner(scope))
    if isinstance(node, Logic):
        parts = [judge(operand, slots) for operand in node.operands]
        decisive = FALSE if node.operator == "and" else TRUE

        def logic(scope: Scope) -> int:
            outcome = TRUE + FALSE - decisive
            for part in parts:
                if (verdict := part(scope)) == decisive:
                    return verdict
                if verdict == UNKNOWN:
                    outcome = UNKNOWN
            return outcome

        return logic
    read = _number(node, slots)
    return lambda scope: TRUE if (flag := read(scope)) == 1 else FALSE if flag == 0 else UNKNOWN


def _judge_comparison(node: Compare, slots: Slots) -> Callable[[Scope], int]:
    def sides(sign: str) -> list[Callable[[Scope], float]]:
        early = early_sides(sign, node.left, node.right)
        return [_number(node.left, slots, early[0]), _number(node.right, slots, early[1])]

    holds, fails = _TESTS[node.operator], _TESTS[OPPOSITE[node.operator]]
    (left, right), (other_left, other_right) = sides(node.operator), sides(OPPOSITE[node.operator])
    twice = any(early_sides(">", node.left, node.right) + early_sides("<", node.left, node.right))

    def compare(scope: Scope) -> int:
        if holds(a := left(scope), b := right(scope)):
            return TRUE
        if twice:
            a, b = other_left(scope), other_right(scope)
        return FALSE if fails(a, b) else UNKNOWN

    return compare


def _number(node: Node, slots: Slots, early: bool = False) -> Callable[[Scope], float]:
    if isinstance(node, Number):
        constant = node.value
        return lambda scope: constant
    if isinstance(node, Unary):
        inner = _number(node.operand, slots)
        if node.operator == "abs":
            return lambda scope: abs(inner(scope))
        return lambda scope: -inner(scope)
    if isinstance(node, Arithmetic):
        left, right = _number(node.left, slots), _number(node.right, slots)
        apply = ranges.ARITHMETIC[node.operator]
        return lambda scope: apply(left(scope), right(scope))
    slot = slots.index(node)
    if early:
        return lambda scope: scope.trackers[slot].early(scope)
    return lambda scope: scope.trackers[slot].value(scope)


def possible(node: Node, slots: Slots, bounds: Bounds) -> int:
    """Every verdict that `judge` could give within `bounds`, and perhaps more."""
    if isinstance(node, Compare):
        can_hold, must_hold = _outlook(node.operator, node, slots, bounds)
        can_fail, must_fail = _outlook(OPPOSITE[node.operator], node, slots, bounds)
        if must_hold or must_fail:
            return TRUE if must_hold else FALSE
        return can_hold * TRUE + can_fail * FALSE + UNKNOWN
    if isinstance(node, Not):
        return _negated(possible(node.operand, slots, bounds))
    if isinstance(node, Logic):
        parts = [possible(operand, slots, bounds) for operand in node.operands]
        if node.operator == "and":
            return functools.reduce(_both, parts)
        return _negated(functools.reduce(_both, map(_negated, parts)))
    low, high, sure = _range(node, slots, bounds)
    return (low <= 1 <= high) * TRUE + (low <= 0 <= high) * FALSE + (not sure) * UNKNOWN


def _outlook(sign: str, node: Compare, slots: Slots, bounds: Bounds) -> tuple[bool, bool]:
    """Whether the comparison, with this sign, can hold and must hold."""
    early = early_sides(sign, node.left, node.right)
    left = _range(node.left, slots, bounds, early[0])
    right = _range(node.right, slots, bounds, early[1])
    if left.never or right.never:
        return False, False
    if sign in ("==", "!="):
        meet = left.low <= right.high and right.low <= left.high
        same = left.low == left.high == right.low == right.high
        can, must = (meet, same) if sign == "==" else (not same, not meet)
    else:
        ends = _TESTS[sign](left.low, right.high), _TESTS[sign](left.high, right.low)
        can, must = any(ends), all(ends)
    return can, must and left.sure and right.sure


def _range(node: Node, slots: Slots, bounds: Bounds, early: bool = False) -> Range:
    if isinstance(node, Number):
        return Range(node.value, node.value, True)
    if isinstance(node, Unary):
        inner = _range(node.operand, slots, bounds)
        return ranges.absolute(inner) if node.operator == "abs" else ranges.negate(inner)
    if isinstance(node, Arithmetic):
        left, right = _range(node.left, slots, bounds), _range(node.right, slots, bounds)
        return ranges.combine(node.operator, left, right)
    return bounds[slots.index(node)][early]


def _negated(verdicts: int) -> int:
    return verdicts & UNKNOWN | (verdicts & TRUE) << 1 | (verdicts & FALSE) >> 1


def _both(left: int, right: int) -> int:
    unknown = (left | right) & UNKNOWN if FALSE not in (left, right) else 0
    return left & right & TRUE | (left | right) & FALSE | unknown
