"""A module's layers: the modules in it that have parameters of their own."""

import weakref
from typing import Any, NamedTuple

from otel_ml._hooks.layers.norms import is_plain
from otel_ml._model.layers import WHOLE_MODEL

# What torch's wrappers add to a name.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_SHARDED = {"FSDPModule", "FullyShardedDataParallel"}
# DTensor's, FSDP's and DeepSpeed's.
_MARKS_OF_SHARDS = ("device_mesh", "_is_flat_param", "_fsdp_flattened", "ds_id")


class Trainable(NamedTuple):
    layer: int
    name: str
    tensor: Any


class WatchedModel:
    """Does not keep the model alive. Its layers are fixed, and their parameters may be replaced."""

    def __init__(self, torch: Any, model: Any) -> None:
        self._torch = torch
        parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
        while isinstance(model, parallel) or "_orig_mod" in model._modules:
            model = model.module if isinstance(model, parallel) else model._orig_mod
        self.root = weakref.ref(model)
        self.names: list[str] = []
        self.custom_layers: set[int] = set()  # Those whose class is not torch's own.
        self._modules: list[weakref.ref[Any]] = []
        for name, module in model.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                if not type(module).__module__.startswith("torch.nn."):
                    self.custom_layers.add(len(self.names))
                parts = [part for part in name.split(".") if part not in _WRAPPERS]
                self.names.append(".".join(parts) or WHOLE_MODEL)
                self._modules.append(weakref.ref(module))
        self.trainable: list[Trainable] = []
        self.tied_to: dict[int, list[str]] = {}
        self.has_unreadable = False
        self.is_on_host = self.has_one_dtype = True

    @property
    def modules(self) -> list[tuple[int, Any]]:
        found = enumerate(module() for module in self._modules)
        return [(layer, module) for layer, module in found if module is not None]

    def is_sharded(self) -> bool:
        if (root := self.root()) is None:
            return False
        kinds = {kind.__name__ for one in root.modules() for kind in type(one).__mro__}
        marked = (hasattr(one, mark) for one in root.parameters() for mark in _MARKS_OF_SHARDS)
        return bool(kinds & _SHARDED) or any(marked)

    def find_parameters(self) -> None:
        """Again and again, since layers are frozen, unfrozen, moved and loaded."""
        owners: dict[int, int] = {}
        self.trainable, self.tied_to, self.has_unreadable = [], {}, False
        for layer, module in self.modules:
            for key, tensor in module._parameters.items():
                if tensor is None or not tensor.requires_grad:
                    continue
                if (owner := owners.get(id(tensor))) is not None:
                    if owner != layer:
                        self.tied_to.setdefault(owner, []).append(self.names[layer])
                elif is_plain(self._torch, tensor):
                    owners[id(tensor)] = layer
                    name = f"{self.names[layer]}.{key}".removeprefix(f"{WHOLE_MODEL}.")
                    self.trainable.append(Trainable(layer, name, tensor))
                elif not self._torch.nn.parameter.is_lazy(tensor):
                    self.has_unreadable = True
        self.is_on_host = all(one.tensor.is_cpu for one in self.trainable)
        self.has_one_dtype = len({one.tensor.dtype for one in self.trainable}) == 1

    def gradients(self) -> tuple[list[Trainable], list[Any]]:
        """Not sparse ones, which would have to be coalesced, and that waits for the GPU."""
        owners, found = [], []
        for one in self.trainable:
            if (gradient := one.tensor.grad) is not None and not gradient.is_sparse:
                owners.append(one)
                found.append(gradient)
        return owners, found
