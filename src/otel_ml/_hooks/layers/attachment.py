"""What ties a watcher to the modules that a model has now. It keeps none of them alive."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from otel_ml._hooks import module_calls
from otel_ml._hooks.layers.model import WatchedModel

NO_LAYER = -1  # For a root that has no parameters of its own.


class DetourMaker(Protocol):
    def __call__(self, layer: int, *, is_root: bool) -> Callable[..., Any]: ...


class LayerAttachment:
    """Once the root is gone, `on_drop` is called as each layer goes, on any thread.

    It is told whether that was the last.
    """

    def __init__(self, model: WatchedModel, on_drop: Callable[[bool], None]) -> None:
        self._model, self._on_drop = model, on_drop
        self.lost = 0  # Layers that the script has dropped since `attach`.
        self._deaths: list[weakref.finalize[[], Any]] = []
        self._detoured: list[Callable[[], object]] = []

    def attach(self, make_detour: DetourMaker | None) -> None:
        self.detach()
        root, layers = self._model.root(), self._model.modules
        self._deaths = [weakref.finalize(module, self._lose_layer) for _, module in layers]
        for death in self._deaths:
            death.atexit = False
        if make_detour is None:
            return
        if root is not None and not any(module is root for _, module in layers):
            layers.append((NO_LAYER, root))
        for layer, module in layers:
            module_calls.detours[id(module)] = make_detour(layer, is_root=module is root)
            forget = weakref.finalize(module, module_calls.detours.pop, id(module), None)
            self._detoured.append(forget)

    def detach(self) -> None:
        for death in self._deaths:
            death.detach()
        for forget in self._detoured:
            forget()
        self._deaths, self._detoured, self.lost = [], [], 0

    def _lose_layer(self) -> None:
        self._model.trainable = []  # They would keep its weights alive.
        self.lost += 1
        if self._model.root() is None:
            self._on_drop(self.lost == len(self._deaths))
