"""Hooks that keep the gradients of autograd nodes, made once and used pass after pass.

`register_prehook` makes a dict, a handle and more for each node, in memory that is out of the
cache. This takes the step that `Tensor.register_hook` ends with, and makes nothing in Python.
"""

import functools
from typing import Any


class GradientSlots:
    """A node keeps its hook for life, so a slot gets a new one if its node may run later."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.arrived: dict[int, Any] = {}  # By slot, in the order that they came.
        self._carriers: dict[int, Any] = {}  # A node takes its hooks from a tensor.

    def attach(self, node: Any, slot: int) -> None:
        """For the gradient of the node's first output."""
        if (carrier := self._carriers.get(slot)) is None:
            carrier = self._carriers[slot] = self._torch.empty(0, device="cpu")
            carrier._backward_hooks = {0: self.hook(slot)}
        node._register_hook_dict(carrier)

    def hook(self, slot: int) -> Any:
        return functools.partial(self.arrived.__setitem__, slot)

    def retire(self, slot: int) -> None:
        """Takes the hook from all nodes that have it."""
        if (carrier := self._carriers.pop(slot, None)) is not None:
            carrier._backward_hooks.clear()

    def end_pass(self, *, may_run_again: bool) -> dict[int, Any]:
        """Gives up the gradients that have arrived."""
        arrived = self.arrived.copy()
        self.arrived.clear()
        for slot in self._carriers.keys() - (() if may_run_again else arrived):
            self.retire(slot)
        return arrived
