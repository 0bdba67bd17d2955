"""A module's layers: the modules in it that have parameters of their own."""

import weakref
from collections.abc import Iterator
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
    """Does not keep the model alive. Its layers and their parameters may be replaced."""

    def __init__(self, torch: Any, model: Any) -> None:
        self._torch = torch
        parallel = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
        while isinstance(model, parallel) or "_orig_mod" in model._modules:
            model = model.module if isinstance(model, parallel) else model._orig_mod
        self.root = weakref.ref(model)
        self._parts = [(name, weakref.ref(module)) for name, module in model.named_modules()]
        self.names: list[str] = []
        self.custom_layers: set[int] = set()  # Those whose class is not torch's own.
        self._modules: list[weakref.ref[Any]] = []
        self.find_layers()
        self.trainable: list[Trainable] = []
        self.tied_to: dict[int, list[str]] = {}
        self.has_unreadable = False
        self.is_on_host = self.has_one_dtype = True

    @property
    def modules(self) -> list[tuple[int, Any]]:
        found = enumerate(module() for module in self._modules)
        return [(layer, module) for layer, module in found if module is not None]

    def gpus(self) -> set[Any]:
        return {one.tensor.device for one in self.trainable if one.tensor.is_cuda}

    def is_sharded(self) -> bool:
        modules = [module for _, module in self._named_modules()]
        kinds = {kind.__name__ for one in modules for kind in type(one).__mro__}
        tensors = (tensor for one in modules for tensor in one._parameters.values())
        marked = (hasattr(one, mark) for one in tensors for mark in _MARKS_OF_SHARDS)
        return bool(kinds & _SHARDED) or any(marked)

    def holds_layer_of(self, other: "WatchedModel") -> bool:
        layers = {id(module) for _, module in other.modules}
        return any(id(module) in layers for _, module in self._named_modules())

    def find_layers(self) -> list[int | None] | None:
        """If they have changed, as when a head is replaced, returns the place that each had."""
        found = [(name, module) for name, module in self._named_modules() if _is_layer(module)]
        earlier = {id(module): layer for layer, module in self.modules}
        places = [earlier.get(id(module)) for _, module in found]
        names = [_plain_name(name) for name, _ in found]
        if names == self.names and places == list(range(len(names))):
            return None
        self.names = names
        self._modules = [weakref.ref(module) for _, module in found]
        self.custom_layers = {
            layer
            for layer, module in self.modules
            if not type(module).__module__.startswith("torch.nn.")
        }
        return places

    def find_parameters(self) -> None:
        """Again and again, since layers are frozen, unfrozen, moved and loaded."""
        owners: dict[int, int] = {}
        trainable = []
        self.tied_to, self.has_unreadable = {}, False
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
                    trainable.append(Trainable(layer, name, tensor))
                elif not self._torch.nn.parameter.is_lazy(tensor):
                    self.has_unreadable = True
        self.trainable = trainable  # All at once, since another thread may read it.
        self.is_on_host = all(one.tensor.is_cpu for one in trainable)
        self.has_one_dtype = len({one.tensor.dtype for one in trainable}) == 1

    def gradients(self) -> tuple[list[Trainable], list[Any]]:
        """Not sparse ones, which would have to be coalesced, and that waits for the GPU."""
        owners, found = [], []
        for one in self.trainable:
            if (gradient := one.tensor.grad) is not None and not gradient.is_sparse:
                owners.append(one)
                found.append(gradient)
        return owners, found

    def _named_modules(self) -> Iterator[tuple[str, Any]]:
        """A container that was made only to be watched is gone, and its parts live on."""
        seen: set[Any] = set()
        for name, part in [("", self.root)] if self.root() is not None else self._parts:
            if (module := part()) is not None:
                yield from module.named_modules(memo=seen, prefix=name)


def _is_layer(module: Any) -> bool:
    return bool(own := module._parameters) and any(one is not None for one in own.values())


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS) or WHOLE_MODEL
