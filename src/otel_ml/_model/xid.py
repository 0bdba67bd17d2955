"""An error that NVIDIA's driver reports of a GPU."""

from otel_ml._model.records import Event, Origin, RunKey

GPU_XID = "otel_ml.gpu.xid"

_MEANINGS = {
    8: "the GPU stopped processing",
    13: "graphics engine exception, often a kernel's illegal access",
    31: "memory page fault, often a kernel's illegal address",
    32: "invalid or corrupted command stream",
    43: "the GPU stopped a program's work after a fault in it",
    45: "work was cleaned up after an earlier error or a kill",
    48: "double-bit ECC error",
    62: "an internal micro-controller halted",
    63: "faulty memory was marked for remapping",
    64: "faulty memory could not be remapped",
    74: "NVLink error",
    79: "the GPU has fallen off the bus",
    92: "high rate of single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    109: "context switch timeout",
    119: "the GPU's system processor did not answer",
    120: "error in the GPU's system processor",
    140: "unrecovered ECC error",
    154: "the GPU's recovery action changed",
}


class XidError(Event):
    __slots__ = ()

    @classmethod
    def of(
        cls,
        origin: Origin,
        subject: RunKey | None,
        time_ns: int,
        *,
        gpu: str,
        index: str,
        code: int,
    ) -> "XidError":
        body = {"gpu": gpu, "index": index, "code": code, "meaning": _MEANINGS.get(code)}
        return cls(origin, subject, time_ns, GPU_XID, body)
