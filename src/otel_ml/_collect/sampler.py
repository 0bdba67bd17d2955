"""The threads that take samples. GPUs have their own, because a driver call can hang for good."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pynvml

from otel_ml._base.health import Health
from otel_ml._base.timing import Deadline, begin_work
from otel_ml._collect import devices, gpu, host, launch, xid
from otel_ml._model.records import RunKey, Sample
from otel_ml._model.xid import XidError
from otel_ml._record.extensions import Collector
from otel_ml._record.session import Session

# How long `stop` lets a reading in progress finish.
_GRACE_S = 0.25


class SampleCollector(Collector):
    """Records a Sampler's readings in a session."""

    def __init__(self, session: Session) -> None:
        self._writer, self._options = session.writer, session.options
        self._sampler: Sampler | None = None

    def start(self, subject: RunKey | None) -> None:
        self._sampler = Sampler(
            emit=lambda samples: self._writer.sample(samples, subject),
            on_gpus=self._writer.set_gpus,
            on_xid=lambda error: self._record_xid(error, subject),
            health=self._writer.health,
            interval_s=self._options.sample_interval_s,
            directory=self._options.directory,
            **self._placement(subject),
        )
        self._sampler.start()

    @property
    def gpu_setup(self) -> dict[str, Any] | None:
        """None until GPUs have been found."""
        return self._sampler.gpu_setup if self._sampler else None

    def _record_xid(self, error: xid.Xid, subject: RunKey | None) -> None:
        what = {"gpu": error.gpu, "index": error.number}
        origin, now_ns = self._writer.origin, time.time_ns()
        self._writer.submit(XidError.of(origin, subject, now_ns, code=error.code, **what))

    def _placement(self, subject: RunKey | None) -> dict[str, Any]:
        """`torch.multiprocessing.spawn` sets no variables, and its ranks tell `init` themselves."""
        placement = dict(self._options.sampler)
        has_peers = any((run.info.world_size or 1) > 1 for run in self._writer.runs)
        seems_alone = placement.get("local_world_size") == 1
        if subject and has_peers and seems_alone and launch.is_spawned_here():
            placement.update(local_rank=subject.rank, local_world_size=None)
        return placement

    def stop(self, deadline: Deadline) -> None:
        if self._sampler:
            self._sampler.stop(deadline)


class Sampler:
    """Calls `emit` once per source and interval, from its own threads.

    Scope `job` samples this process and its share of the node, `process` nothing but this
    process, and `node` the host and all its GPUs.
    """

    def __init__(
        self,
        *,
        emit: Callable[[list[Sample]], None],
        on_gpus: Callable[[list[dict[str, str]]], None],
        health: Health,
        interval_s: float,
        directory: Path,
        on_xid: Callable[[xid.Xid], None] = lambda error: None,
        local_rank: int = 0,
        local_world_size: int | None = 1,
        scope: Literal["job", "process", "node"] = "job",
        gpu_ids: Sequence[str] | None = None,
    ) -> None:
        self.gpu_setup: dict[str, Any] | None = None
        self._emit, self._on_xid = emit, on_xid
        self._on_gpus = on_gpus
        self._health = health
        self._interval_s = min(interval_s, threading.TIMEOUT_MAX)
        self._local_rank = local_rank
        self._local_world_size = local_world_size
        self._scope = scope
        self._ids = None if scope == "node" else devices.requested_ids(gpu_ids)
        self._sources: list[host.Host | host.Process] = []
        if scope != "node":
            self._sources.append(host.Process())
        if scope == "node" or (scope == "job" and local_rank == 0):
            self._sources.append(host.Host(directory))
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._stopped = False
        self._in_driver_since: float | None = None
        self._reported: set[str] = set()

    def start(self) -> None:
        """Returns at once. The first reading follows without waiting for the interval."""
        self._start_thread("host-sampler", self._sample_host)
        if not devices.hides_all(self._ids):
            self._start_thread("gpu-sampler", self._sample_gpus)

    def _start_thread(self, name: str, loop: Callable[[], None]) -> None:
        thread = threading.Thread(target=loop, name=f"otel_ml-{name}", daemon=True)
        thread.start()
        self._threads.append(thread)

    def stop(self, deadline: Deadline) -> None:
        """A thread that hangs is left behind, and emits nothing if it wakes."""
        self._stopping.set()
        grace = Deadline(min(_GRACE_S, deadline.remaining_s))
        for thread in self._threads:
            thread.join(grace.remaining_s)
        self._stopped = True

    def _rounds(self) -> Iterator[None]:
        while True:
            began = time.monotonic()
            begin_work()
            yield
            # However slow the readings are, rest for half of the interval.
            rest_s = max(self._interval_s - (time.monotonic() - began), self._interval_s / 2)
            if self._stopping.wait(rest_s):
                return

    def _deliver(self, samples: list[Sample]) -> None:
        if samples and not self._stopped:
            self._emit(samples)

    def _fail_once(self, key: str, message: str) -> None:
        if key not in self._reported and not self._stopped:
            self._reported.add(key)
            self._health.fail(key, message)

    def _sample_host(self) -> None:
        for _ in self._rounds():
            for source in self._sources:
                with self._health.guard("Sampling the host"):
                    self._deliver(source.read())
            since = self._in_driver_since
            if since is not None and time.monotonic() - since > gpu.HUNG_AFTER_S:
                self._fail_once(
                    "gpu:hung",
                    f"The NVIDIA driver has not answered for {gpu.HUNG_AFTER_S:g} s. "
                    "GPU samples resume when it does; check `nvidia-smi`.",
                )

    def _sample_gpus(self) -> None:
        gpus: list[gpu.Gpu] = []
        self._in_driver_since = time.monotonic()
        with self._health.guard("Finding GPUs"):
            gpus = self._find_gpus()
            self._listen_for_xids([one.device for one in gpus if one.whole])
        self._in_driver_since = None
        if not gpus:
            return
        for _ in self._rounds():
            for one in gpus:
                self._in_driver_since = time.monotonic()
                with self._health.guard("Sampling a GPU"):
                    reading = one.read()
                    self._deliver(reading.samples)
                    if reading.fault:
                        self._gpu_failed(one.device.index, reading.fault)
                self._in_driver_since = None

    def _listen_for_xids(self, sampled: list[devices.Device]) -> None:
        """On a thread of its own: the faults that matter most also make readings hang."""
        if not sampled or self._stopping.is_set():
            return
        listener = xid.XidListener(sampled)

        def listen() -> None:
            with self._health.guard("Waiting for Xid errors"):
                for error in listener.errors(self._stopping):
                    if not self._stopped:
                        self._on_xid(error)

        if listener.is_supported:
            with contextlib.suppress(RuntimeError):  # Python starts no thread once it is exiting.
                self._start_thread("xid", listen)

    def _gpu_failed(self, index: str, reason: object) -> None:
        self._fail_once(f"gpu:{index}", f"Cannot read GPU {index}: {reason}. Check `nvidia-smi`.")

    def _find_gpus(self) -> list[gpu.Gpu]:
        try:
            cards = devices.find_cards()
        except pynvml.NVMLError as error:
            if gpu.is_fault(error) or error.value == pynvml.NVML_ERROR_NO_PERMISSION:
                self._fail_once("gpu:driver", f"No GPU samples: {error}. Check `nvidia-smi`.")
            return []
        for number, card in enumerate(devices.counted_by_cuda(cards)):
            if card.error is not None and (self._ids is None or str(number) in self._ids):
                self._gpu_failed(card.index, card.error)

        seen = devices.visible(cards, self._ids)
        if not seen and (forbidden := [card.index for card in cards if card.is_forbidden]):
            self._health.warn(
                "gpu:forbidden",
                f"No GPU samples: this process may not open GPU {', '.join(forbidden)}, and "
                "CUDA_VISIBLE_DEVICES numbers only those that it may. Check `nvidia-smi`.",
            )
        if devices.order_is_uncertain(cards, self._ids):
            self._health.warn(
                "gpu:order",
                "This machine has GPUs of several kinds, which CUDA may number differently from "
                "nvidia-smi. Set CUDA_DEVICE_ORDER=PCI_BUS_ID so that the right ones are sampled.",
            )
        given = sampled = seen
        if self._scope == "process":
            sampled = []
        elif self._scope == "job":
            on_machine = len(devices.visible(cards, None))
            given, sampled = devices.share(
                seen, on_machine, self._local_rank, self._local_world_size
            )
        if given and not self._stopped:
            self._on_gpus([device.identity() for device in given])
            self.gpu_setup = gpu.describe_setup(given)
        # A rank can hold memory on any card that it sees, often by mistake on the first.
        return [gpu.Gpu(one, whole=one in sampled, own=self._scope != "node") for one in seen]
