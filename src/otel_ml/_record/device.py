"""One-element arrays and tensors, read without waiting for the device that computes them."""

import collections
import ctypes
import sys
from abc import ABC, abstractmethod
from typing import Any

from otel_ml._record import scalars
from otel_ml._record.scalars import Refused

RING_SLOTS = 65_536

# NaNs that no arithmetic produces: a GPU's 0/0 is 0x7FFFFFFF. One marks a slot as unwritten.
_MARKERS = {"float32": ("int32", 0x7FC5A5A5), "float64": ("int64", 0x7FF8A5A5A5A5A5A5)}
_FITS_FLOAT32 = ("torch.float32", "torch.float16", "torch.bfloat16")


def has_gpu_failed(cuda: Any, device: Any) -> bool:
    """Whether a kernel has failed there, as by an index out of range. Every call then raises."""
    try:
        with cuda.device(device):
            cuda.is_current_stream_capturing()
    except RuntimeError:
        return True
    return False


def never_free(holder: object) -> None:
    """Not even at exit: once the GPU has failed, torch aborts if pinned memory is freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


class Pending(ABC):
    """A number on its way from a device."""

    @abstractmethod
    def take(self) -> float | None:
        """The number, once, or None while it has not arrived."""

    def abandon(self) -> None:  # noqa: B027
        """Nobody will take the number."""


class Ring:
    """Pinned host memory that the GPU copies into, in stream order.

    The recorder looks at it through NumPy. It must make no CUDA call, not even an event query:
    that makes the training thread raise if it is capturing a CUDA graph.
    """

    def __init__(self, torch: Any, dtype: str, *, pinned: bool = True) -> None:
        # A tensor made in inference mode cannot be written outside it.
        with torch.inference_mode(False):
            self._tensor = torch.empty(
                RING_SLOTS, dtype=getattr(torch, dtype), device="cpu", pin_memory=pinned
            )
        never_free(self._tensor)
        bits, self._marker = _MARKERS[dtype]
        self._numbers = self._tensor.numpy()
        self._bits = self._numbers.view(bits)
        self._free = collections.deque(range(RING_SLOTS))

    def copy(self, tensor: Any) -> Pending:
        try:
            index = self._free.popleft()
        except IndexError:
            raise Refused("device_behind", "too many values are waiting for the GPU") from None
        self._bits[index] = self._marker
        try:
            self._tensor[index].copy_(tensor.detach().reshape(()), non_blocking=True)
        except Exception:
            self._free.append(index)
            raise
        return _Slot(self, index)

    def take(self, index: int) -> float | None:
        if self._bits[index] == self._marker:
            return None
        number = float(self._numbers[index])
        self._free.append(index)
        return number

    def abandon(self, index: int) -> None:
        # Last in line: its copy lands long before the slot is used again.
        self._free.append(index)


class _Slot(Pending):
    def __init__(self, ring: Ring, index: int) -> None:
        self._ring, self._index = ring, index

    def take(self) -> float | None:
        return self._ring.take(self._index)

    def abandon(self) -> None:
        self._ring.abandon(self._index)


class _JaxResult(Pending):
    def __init__(self, jax: Any, array: Any) -> None:
        # Of this host's shard, so that no other host has to take part.
        self._array = copy_of_jax_array(jax, array.addressable_data(0))

    def take(self) -> float | None:
        return float(self._array.item()) if self._array.is_ready() else None


_rings: dict[str, Ring] = {}


def is_plain_tensor(value: Any) -> bool:
    """Of torch's own class, and no subclass."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def read(value: Any) -> float | Pending:
    """The number in a scalar or a one-element array. Raises Refused."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if not is_plain_tensor(value):
        value = scalars.unwrap(value)
    if torch and isinstance(value, torch.Tensor):
        if value.is_cuda or type(value) is torch.Tensor:
            if value.numel() != 1 or value.is_complex():
                scalars.check_is_one_number(value)
            return _read_torch(torch, value)
    elif jax and isinstance(value, jax.Array):
        scalars.check_is_one_number(value)
        check_jax_array(jax, value)
        return _JaxResult(jax, value)
    return float(scalars.read_on_host(value))


def _read_torch(torch: Any, tensor: Any) -> float | Pending:
    if tensor.is_cpu:
        return float(tensor.item())
    check_can_copy(torch, tensor, fix="pass tensor.item()")
    dtype = "float32" if str(tensor.dtype) in _FITS_FLOAT32 else "float64"
    ring = _rings.get(dtype) or _rings.setdefault(dtype, Ring(torch, dtype))
    return ring.copy(tensor)


def check_can_copy(torch: Any, tensor: Any, *, fix: str) -> None:
    """For a tensor that is not on the CPU. Raises Refused."""
    if not tensor.is_cuda:
        raise Refused("bad_value", f"reading from {tensor.device} would wait; {fix}")
    if torch.cuda.is_current_stream_capturing():
        # The copy would become part of the graph, and overwrite the slot on every replay.
        raise Refused("graph_capture", "a CUDA graph is being captured; report after replay()")


def check_jax_array(jax: Any, array: Any) -> None:
    """Raises Refused."""
    if isinstance(array, jax.core.Tracer):
        raise Refused("bad_value", "it is being traced; report outside jax.jit")
    if array.is_deleted():
        raise Refused("bad_value", "the array has been donated or deleted; report it earlier")


def copy_of_jax_array(jax: Any, array: Any) -> Any:
    """A queued copy, because the array itself is deleted if the next step is given it to keep."""
    with jax.ensure_compile_time_eval():  # Outside any trace.
        copy = jax.device_put(array, may_alias=False)
    copy.copy_to_host_async()
    return copy
