"""Arrays and tensors of any library, read without waiting for the device that computes them."""

import collections
import functools
import os
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from otel_ml._record import device, scalars
from otel_ml._record.scalars import Refused

# Freeing pinned memory records a CUDA event, so it is left to the next thread that takes some.
_spent: collections.deque[Any] = collections.deque()
device.never_free(_spent)


class HostCopy:
    """An array as it was. `read` is for any thread, once it `has_arrived`."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def has_arrived(self) -> bool:
        return True

    def read(self) -> NDArray[Any]:
        return np.asarray(self._array)


class _CudaCopy(HostCopy):
    """A number is copied right after it, in stream order. When that has arrived, so has this.

    Only the constructor makes CUDA calls.
    """

    _last: device.Pending | None = None

    def __init__(self, tensor: Any) -> None:
        self._array, self._pid, self._lock = None, os.getpid(), threading.Lock()
        torch = sys.modules["torch"]
        if _spent and not device.has_gpu_failed(torch.cuda, tensor.device):
            _spent.clear()
        super().__init__(as_numpy(tensor.contiguous()))
        self._last = _ring(torch).copy(tensor.new_zeros((), dtype=torch.float32))

    def has_arrived(self) -> bool:
        if self._pid != os.getpid():  # A forked child has none of its parent's pinned memory.
            return True
        with self._lock:
            if self._last and self._last.take() is not None:
                self._last = None
            return self._last is None

    def read(self) -> NDArray[Any]:
        if self._pid != os.getpid():
            raise Refused(
                "bad_value", "it was made on a GPU by the parent process; report it there"
            )
        return super().read()

    def __del__(self, keep: Any = _spent.append) -> None:
        keep(self._array)
        if self._last:
            self._last.abandon()


@functools.cache
def _ring(torch: Any) -> device.Ring:
    """Apart from those of reported numbers, which must never find their slots taken."""
    return device.Ring(torch, "float32")


class _JaxCopy(HostCopy):
    def __init__(self, array: Any) -> None:
        super().__init__(device.copy_of_jax_array(sys.modules["jax"], array))

    def has_arrived(self) -> bool:
        try:
            return bool(self._array.is_ready())
        except Exception:  # Its computation has failed, which `read` will tell.
            return True


def is_tensor(value: Any) -> bool:
    return scalars.is_instance(value, "torch", "Tensor")


def is_jax(value: Any) -> bool:
    return scalars.is_instance(value, "jax", "Array")


def is_on_device(array: Any) -> bool:
    return is_jax(array) or (is_tensor(array) and array.is_cuda)


def usable(value: Any) -> Any:
    """A tensor on the CPU or CUDA, a JAX array, or a NumPy array. No copy. Raises Refused."""
    value = scalars.unwrap(value)
    if is_tensor(value):
        value = _usable_tensor(value)
    elif is_jax(value):
        device.check_jax_array(sys.modules["jax"], value)
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise Refused("bad_value", "this host has only a part of it; pass addressable_data(0)")
        value = value.addressable_data(0) if value.is_fully_replicated else value
    else:
        scalars.check_is_on_host(value, fix="copy it to NumPy first")
        value = np.asarray(filled(value))
    if "complex" in str(value.dtype):
        raise Refused("bad_value", "it is complex; report its parts")
    return value


def is_masked(value: Any) -> bool:
    return scalars.is_instance(value, "numpy.ma", "MaskedArray")


def filled(value: Any) -> Any:
    """With NaN for what is masked, which takes a copy."""
    if not is_masked(value):
        return value
    return value.astype(float).filled(np.nan) if value.mask.any() else value.data


def _usable_tensor(tensor: Any) -> Any:
    if tensor.device.type != "cpu":
        device.check_can_copy(sys.modules["torch"], tensor, fix="pass tensor.cpu()")
    if "sparse" in str(tensor.layout):
        raise Refused("bad_value", "it is sparse; pass its to_dense()")
    return tensor.detach()


def size_of(array: Any) -> int:
    """The bytes that `copy_of` would take."""
    if is_tensor(array):
        return int(array.numel() * (4 if _is_foreign_float(array) else array.element_size()))
    return int(array.nbytes)


def copy_of(array: Any) -> HostCopy:
    """Of one that is `usable`."""
    if not is_on_device(array):
        return HostCopy(np.array(as_numpy(array)))
    return _JaxCopy(array) if is_jax(array) else _CudaCopy(array)


def as_numpy(array: Any) -> NDArray[Any]:
    """It may share a CPU tensor's memory. That of a CUDA tensor is pinned, and is filled later."""
    if not is_tensor(array):
        return np.asarray(array)
    tensor = array.float() if _is_foreign_float(array) else array
    found: NDArray[Any] = tensor.resolve_neg().to("cpu", non_blocking=True).numpy()
    return found


def _is_foreign_float(tensor: Any) -> bool:
    """NumPy has no bfloat16 or float8."""
    is_short = tensor.is_floating_point() and tensor.element_size() < 4
    return bool(is_short and str(tensor.dtype) != "torch.float16")


def check_is_numeric(array: Any, what: str) -> None:
    if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, np.longdouble):
        held = "text" if array.dtype.kind in "US" else array.dtype
        raise Refused("bad_value", f"{what} takes numbers, not {held}")
