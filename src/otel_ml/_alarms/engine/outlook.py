"""The verdicts that a condition may have from now to the end of a stretch, as a sum of flags.

It may name one that will not come, but never leaves one out.
"""

import functools
import operator
from collections.abc import Callable

from otel_ml._alarms.engine import bounds
from otel_ml._alarms.engine.bounds import Bounds
from otel_ml._alarms.engine.stretch import BlockStretch
from otel_ml._alarms.engine.terms import AlarmScope
from otel_ml._alarms.engine.verdicts import FALSE, OPPOSITE, TRUE, UNKNOWN, Slots, early_sides
from otel_ml._alarms.language.expression import Arithmetic, Compare, Logic, Node, Not, Number, Unary

Outlook = Callable[[AlarmScope, BlockStretch], int]
_Read = Callable[[AlarmScope, BlockStretch], Bounds]

_ARITHMETIC: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "+": functools.partial(bounds.combine, operator.add),
    "-": functools.partial(bounds.combine, operator.sub),
    "*": functools.partial(bounds.combine, operator.mul),
    "/": bounds.divide,
}
_MAY_HOLD: dict[str, Callable[[Bounds, Bounds], bool]] = {
    "<": lambda left, right: left.low < right.high,
    "<=": lambda left, right: left.low <= right.high,
    ">": lambda left, right: left.high > right.low,
    ">=": lambda left, right: left.high >= right.low,
    "==": lambda left, right: left.low <= right.high and left.high >= right.low,
    "!=": lambda left, right: left.low < right.high or left.high > right.low,
}


def foresee(node: Node, slots: Slots) -> Outlook:
    if isinstance(node, Compare):
        return _foresee_comparison(node, slots)
    if isinstance(node, Not):
        inner = foresee(node.operand, slots)
        return lambda scope, stretch: _negated(inner(scope, stretch))
    if isinstance(node, Logic):
        return _foresee_logic(node, slots)
    read = _number(node, slots)

    def flag(scope: AlarmScope, stretch: BlockStretch) -> int:
        low, high, may_be_unknown = read(scope, stretch)
        return TRUE * (high >= 1) | FALSE * (low <= 0) | UNKNOWN * may_be_unknown

    return flag


def _negated(possible: int) -> int:
    return TRUE * bool(possible & FALSE) | FALSE * bool(possible & TRUE) | possible & UNKNOWN


def _foresee_logic(node: Logic, slots: Slots) -> Outlook:
    parts = [foresee(operand, slots) for operand in node.operands]
    decisive, neutral = (FALSE, TRUE) if node.operator == "and" else (TRUE, FALSE)

    def logic(scope: AlarmScope, stretch: BlockStretch) -> int:
        in_any, in_all = 0, neutral
        for part in parts:
            if (possible := part(scope, stretch)) == decisive:
                return decisive
            in_any, in_all = in_any | possible, in_all & possible
        return in_any & ~neutral | in_all

    return logic


def _foresee_comparison(node: Compare, slots: Slots) -> Outlook:
    sign, opposite = node.operator, OPPOSITE[node.operator]
    may_hold, may_fail = _MAY_HOLD[sign], _MAY_HOLD[opposite]
    early, other_early = (early_sides(one, node.left, node.right) for one in (sign, opposite))
    left, right = _number(node.left, slots, early[0]), _number(node.right, slots, early[1])
    other_left = _number(node.left, slots, other_early[0])
    other_right = _number(node.right, slots, other_early[1])

    def compare(scope: AlarmScope, stretch: BlockStretch) -> int:
        a, b = left(scope, stretch), right(scope, stretch)
        if not (a.may_be_unknown or b.may_be_unknown or may_fail(a, b)):
            return TRUE
        possible = TRUE * may_hold(a, b)
        if early != other_early:
            a, b = other_left(scope, stretch), other_right(scope, stretch)
            if not (a.may_be_unknown or b.may_be_unknown or may_hold(a, b)):
                return possible | FALSE
            return possible | FALSE * may_fail(a, b) | UNKNOWN
        return possible | FALSE * may_fail(a, b) | UNKNOWN * (a.may_be_unknown or b.may_be_unknown)

    return compare


def _number(node: Node, slots: Slots, early: bool = False) -> _Read:
    if isinstance(node, Number):
        constant = bounds.exactly(node.value)
        return lambda scope, stretch: constant
    if isinstance(node, Unary):
        inner = _number(node.operand, slots)
        change = bounds.absolute if node.operator == "abs" else bounds.negative
        return lambda scope, stretch: change(inner(scope, stretch))
    if isinstance(node, Arithmetic):
        left, right = _number(node.left, slots), _number(node.right, slots)
        apply = _ARITHMETIC[node.operator]
        return lambda scope, stretch: apply(left(scope, stretch), right(scope, stretch))
    slot = slots.index(node)
    return lambda scope, stretch: scope.states[slot].bounds(scope, stretch, early)
