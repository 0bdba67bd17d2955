"""A condition's verdict at one moment: true, false or unknown."""

import math
import operator
from collections.abc import Callable, Sequence

from otel_ml._alarms.engine.terms import AlarmScope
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

TRUE, FALSE, UNKNOWN = 1, 2, 4  # Flags, so that an outlook can name several.
OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}

Slots = Sequence[Term | Trials]  # What each of a scope's states stands for.

_NEGATED = {TRUE: FALSE, FALSE: TRUE, UNKNOWN: UNKNOWN}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left / right if right else math.nan,
}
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
    return _number(node, ())(AlarmScope())


def judge(node: Node, slots: Slots) -> Callable[[AlarmScope], int]:
    if isinstance(node, Compare):
        return _judge_comparison(node, slots)
    if isinstance(node, Not):
        inner = judge(node.operand, slots)
        return lambda scope: _NEGATED[inner(scope)]
    if isinstance(node, Logic):
        parts = [judge(operand, slots) for operand in node.operands]
        decisive = FALSE if node.operator == "and" else TRUE

        def logic(scope: AlarmScope) -> int:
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


def _judge_comparison(node: Compare, slots: Slots) -> Callable[[AlarmScope], int]:
    def sides(sign: str) -> list[Callable[[AlarmScope], float]]:
        early = early_sides(sign, node.left, node.right)
        return [_number(node.left, slots, early[0]), _number(node.right, slots, early[1])]

    holds, fails = _TESTS[node.operator], _TESTS[OPPOSITE[node.operator]]
    (left, right), (other_left, other_right) = sides(node.operator), sides(OPPOSITE[node.operator])
    twice = any(early_sides(">", node.left, node.right) + early_sides("<", node.left, node.right))

    def compare(scope: AlarmScope) -> int:
        if holds(a := left(scope), b := right(scope)):
            return TRUE
        if twice:
            a, b = other_left(scope), other_right(scope)
        return FALSE if fails(a, b) else UNKNOWN

    return compare


def _number(node: Node, slots: Slots, early: bool = False) -> Callable[[AlarmScope], float]:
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
        apply = _ARITHMETIC[node.operator]
        return lambda scope: apply(left(scope), right(scope))
    slot = slots.index(node)
    if early:
        return lambda scope: scope.states[slot].early(scope)
    return lambda scope: scope.states[slot].value(scope)
