"""The L2 norms of many tensors, taken in few calls and read without waiting for a device."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from otel_ml._record.media import arrays


class Norm:
    """`value` is set once its batch has arrived."""

    value = 0.0


class NormBatch:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._sent: list[tuple[list[Norm], arrays.HostCopy]] = []

    def add(self, tensors: Sequence[Any]) -> list[Norm]:
        """Of what the tensors hold now, in the order of their device's work."""
        norms = [Norm() for _ in tensors]
        groups: dict[Any, list[int]] = collections.defaultdict(list)
        for at, tensor in enumerate(tensors):
            groups[tensor.device, tensor.dtype].append(at)
        for places in groups.values():
            vector = norms_of(self._torch, [tensors[at] for at in places])
            self._sent.append(([norms[at] for at in places], arrays.copy_of(vector)))
        return norms

    def has_arrived(self) -> bool:
        for norms, vector in self._sent:
            if not vector.has_arrived():
                return False
            for norm, value in zip(norms, vector.read().tolist(), strict=True):
                norm.value = value
        self._sent = []
        return True


def norms_of(torch: Any, tensors: Sequence[Any]) -> Any:
    """A float32 vector. The tensors have one device and one dtype."""
    if tensors[0].is_cpu and tensors[0].itemsize >= 4:
        norms = [math.sqrt(square) for square in host_squares(torch, tensors)]
        return torch.tensor(norms, dtype=torch.float64, device="cpu").float()
    # In half precision a sound tensor's norm can overflow.
    wide = torch.float32 if tensors[0].itemsize < 4 else None
    with torch.no_grad(), torch._C._DisableAutocast():
        if not any(tensor.ndim for tensor in tensors):  # As those of `norm_of` are.
            return torch.stack([*tensors]).float().abs()
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide)).float()


def norm_of(torch: Any, tensor: Any) -> Any:
    """A scalar on the tensor's device. Its own norm is the same, so it can stand in for it."""
    if tensor.is_cpu and tensor.itemsize >= 4 and tensor.is_contiguous():
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            flat = tensor.ravel()
            return flat.dot(flat).sqrt()
    wide = torch.float32 if tensor.dtype is torch.float16 else None
    return torch.linalg.vector_norm(tensor.detach(), dtype=wide)


def host_squares(torch: Any, tensors: Sequence[Any]) -> list[float]:
    """The squared norms of tensors on the CPU that have one dtype."""
    if tensors[0].itemsize < 4:
        return [norm * norm for norm in norms_of(torch, tensors).tolist()]
    # A dot product reads several times as fast as torch's norm. Autocast would halve its range.
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        return [flat.dot(flat).item() for flat in map(torch.flatten, tensors)]


def is_plain(torch: Any, tensor: Any) -> bool:
    """Whether it is a dense tensor of floats whose norm takes no collective, and no wait."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_inference())
    )


def is_host_number(torch: Any, tensor: Any) -> bool:
    return is_plain(torch, tensor) and tensor.is_cpu and tensor.numel() == 1


def is_recorded(torch: Any) -> bool:
    """Whether a CUDA graph, a tracer or a transform would take our operations for the model's."""
    core = torch._C
    return bool(
        core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or core._get_tracing_state()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
