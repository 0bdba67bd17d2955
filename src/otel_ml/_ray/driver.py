"""One `fit()`: the driver's session, and the threads that watch the cluster and its nodes."""

import collections
import contextlib
import dataclasses
import hashlib
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from otel_ml._base import capture as captures
from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._base.settings import DEFAULT_DIRECTORY
from otel_ml._base.timing import Deadline, begin_work
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._model.params import clean
from otel_ml._ray import internals
from otel_ml._ray import storage as _storage
from otel_ml._ray.fleet import Fleet
from otel_ml._ray.relay import Relay
from otel_ml._ray.settings import Settings
from otel_ml._ray.status import ClusterMonitor
from otel_ml._record import exits
from otel_ml._record.intake import new_span_id
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import INTERRUPTED_S, OpenSession, Options, Session

POLL_S = 5.0  # When sampling is switched off: the agents still follow the nodes.
GPUS_AWAITED_S = 300.0
# How long a `fit()` that has stopped saying so still counts as going on, if its job lives. It also
# allows for the clock of whoever asks.
FIT_LEASE_S = 600.0


class Driver:
    """Raises ConfigError for alarms that cannot be set up, and nothing once it is made.

    Only `flush` and `close` wait for anything. With `is_users_script`, this process's command and
    code are what made the trials, and are recorded.
    """

    def __init__(
        self,
        settings: Settings,
        storage: internals.RayStorage,
        *,
        controls: Any,
        open_session: OpenSession,
        is_users_script: bool = False,
    ) -> None:
        self.id, self.span_id, self._start_ns = os.urandom(8).hex(), new_span_id(), time.time_ns()
        self.at_close: list[Callable[[], None]] = []
        self.at_poll: list[Callable[[], None]] = []
        self.count_trials: Callable[[], int] = lambda: 1  # Those that have not ended.
        self._settings, self._storage, self._open_session = settings, storage, open_session
        self.labels: dict[str, Any] = {"tags": settings.tags, "notes": settings.notes}
        self._chores: collections.deque[Callable[[], None]] = collections.deque()
        self._flushes: list[tuple[threading.Event, Deadline]] = []
        self._probes: dict[Any, ActiveRun] = {}
        # The node of each attempt, until its end has been seen.
        self._placed: dict[ActiveRun, str] = {}
        self._gpu_ids: dict[ActiveRun, tuple[str, list[str], float]] = {}
        self._closing, self._deadline = threading.Event(), Deadline(0)
        self._threads: list[threading.Thread] = []
        self._has_all_journals = threading.Event()
        self._upload: _storage.Upload | None = None
        self.session = self._open(controls, is_users_script)
        self.writer = self.session.writer
        self.session.collect(None)
        self._cancel_exit = exits.call_at_exit(self.close)
        if self.session.is_open and ray.is_initialized():
            with self.guard("Starting to watch the cluster"):
                self._watch()

    def guard(self, stage: str) -> contextlib.AbstractContextManager[None]:
        return self.writer.health.guard(stage)

    def publish(self, **more: Any) -> None:
        """Tell this job's workers what a bare `init()` joins."""
        plan: dict[str, Any] = {"experiment": self.writer.origin.experiment, "session": self.id}
        plan |= {"trace_id": self.writer.trace_id, "span_id": self.span_id}
        if self._settings.capture is not None:
            plan["capture"] = sorted(self._settings.capture)
        internals.put_plan(self._storage.path, {**plan, **more})

    def later(self, chore: Callable[[], None]) -> None:
        """Do something that may block, in order, off Ray's thread."""
        if self._threads:
            self._chores.append(chore)
        else:
            chore()

    def locate(self, run: ActiveRun, where: Any) -> None:
        """Record where an attempt runs. `where` is from `internals.probe` or `train_workers`."""
        if self._threads:
            self._probes[where if isinstance(where, ray.ObjectRef) else _Known(where)] = run

    def flush(self, timeout_s: float) -> bool:
        """Before an alarm ends the cluster: whether all recorded so far, on any node, is safe."""
        deadline, fetched = Deadline(timeout_s), threading.Event()
        self._flushes.append((fetched, Deadline(timeout_s / 2)))
        done = not self._threads or self._closing.is_set() or fetched.wait(timeout_s / 2)
        done = self.session.flush(deadline.remaining_s) and done
        return self._upload_within(deadline) and done

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._cancel_exit()
        for end in self.at_close:
            with self.guard("Ending the trials"):
                end()
        # The last third is kept for the destinations.
        total_s = self._settings.close_timeout_s
        deadline, self._deadline = Deadline(total_s), Deadline(total_s * 2 / 3)
        self._closing.set()
        if self._threads and ray.is_initialized():
            with self.guard("Withdrawing the workers' plan"):
                internals.put_plan(self._storage.path, None)
        try:
            for thread in self._threads:
                thread.join(min(self._deadline.remaining_s + 0.5, deadline.remaining_s))
        except (KeyboardInterrupt, SystemExit):
            deadline = Deadline(min(INTERRUPTED_S, deadline.remaining_s))
            raise
        finally:
            self._close_session(deadline)

    def _close_session(self, deadline: Deadline) -> None:
        attributes = {"storage_path": _storage.uri(self._storage.filesystem, self._storage.path)}
        times = (self._start_ns, time.time_ns())
        self.writer.span("experiment", None, *times, attributes, span_id=self.span_id)
        self.session.close(deadline.remaining_s)
        self._upload_within(deadline)

    def _upload_within(self, deadline: Deadline) -> bool:
        if self._upload is None:
            return True
        copying = self._start("upload", self._upload.copy_changes)
        copying.join(deadline.remaining_s)
        if copying.is_alive():
            self._upload.fail("it did not finish in time")
        return self._upload.complete and not copying.is_alive()

    def _open(self, controls: Any, is_users_script: bool) -> Session:
        settings, storage = self._settings, self._storage
        experiment = settings.experiment or storage.name
        # The same after `Tuner.restore`, with no state to lose.
        seed = f"{experiment}\0{storage.path}".encode(errors="replace")
        trace_id = hashlib.sha256(seed).hexdigest()[:32]
        remote = settings.directory is None and not _storage.is_local(storage.filesystem)
        directory = settings.directory or Path(storage.path, DEFAULT_DIRECTORY)
        directory = self._scratch() if remote else directory
        chosen = captures.UNOBTRUSIVE if settings.capture is None else settings.capture
        options = Options(
            experiment,
            directory,
            settings.send_to,
            max_disk_mb=settings.max_disk_mb,
            trace_id=trace_id,
            capture=chosen & {"provenance", "diff"} if is_users_script else captures.NOTHING,
            alarms=settings.alarms,
            alarm_controls=controls,
            alarm_flush=self.flush,
            compact_interval_s=settings.compact_interval_s,
        )
        try:
            session = self._open_session(options)
        except ConfigError as error:
            # Things have changed since the callback was made, and Ray must not pay for it.
            usable = [target for target in settings.send_to if _is_usable(target)]
            where = self._scratch() if usable == settings.send_to else options.directory
            options = dataclasses.replace(options, directory=where, send_to=usable)
            session = self._open_session(options)
            session.health.fail("ray:setup", f"{error} Recording to {where} goes on without it.")
        if remote and session.is_open:
            self._upload = _storage.Upload(options.directory, storage, session.health)
            session.takers.append(self._upload)
        return session

    def _scratch(self) -> Path:
        return Path(internals.session_folder(), "otel-ml", self.id, "driver")

    def _watch(self) -> None:
        self.publish()
        self._job = internals.job_id()
        self._relay = Relay(self.session)
        self._monitor = ClusterMonitor(self.writer, self._settings.status_interval_s)
        experiment, interval_s = self.writer.origin.experiment, self._settings.sample_interval_s
        agent_args = (experiment, self.id, interval_s, self._open_session)
        self._fleet = Fleet(agent_args, self.writer.health, self._relay)
        loops = {"nodes": self._follow_nodes, "cluster": self._follow_cluster}
        loops["storage"] = self._follow_storage
        self._threads = [self._start(name, loop) for name, loop in loops.items()]

    def _start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            begin_work(gentle_s=0)
            with self.guard(f"The {name} thread"):
                work()

        thread = threading.Thread(target=run, name=f"otel_ml-ray-{name}", daemon=True)
        thread.start()
        return thread

    def _follow_cluster(self) -> None:
        interval_s = self._settings.sample_interval_s or POLL_S
        with contextlib.closing(self._monitor):
            while ray.is_initialized():
                if last := self._closing.is_set():
                    # The cluster must not look idle before the last trial's results are in.
                    self._has_all_journals.wait(self._deadline.remaining_s)
                with self.guard("Polling the cluster"):
                    self._monitor.poll(None if last else self._describe_fit(interval_s))
                for poll in self.at_poll:
                    with self.guard("Polling the cluster"):
                        poll()
                if last:
                    return
                self._closing.wait(interval_s)

    def _describe_fit(self, interval_s: float) -> dict[str, Any]:
        return {
            "job": self._job,
            "until": time.time() + interval_s + FIT_LEASE_S,
            "experiment": self.writer.origin.experiment,
            "trials": max(1, self.count_trials()),  # A searcher may have yet to make the next.
        }

    def _follow_storage(self) -> None:
        upload_at, last = time.monotonic() + _storage.UPLOAD_S, False
        while not last:
            last = self._closing.wait(0.1)
            while self._chores:
                with self.guard("Recording a checkpoint"):
                    self._chores.popleft()()
            is_due = time.monotonic() >= upload_at
            if self._upload and not last and (is_due or self._upload.is_urgent):
                with self.guard("Copying the archive"):
                    self._upload.copy_changes()
                upload_at = time.monotonic() + _storage.UPLOAD_S

    def _follow_nodes(self) -> None:
        more = False
        while not self._closing.wait(0.02 if more else self._fleet.interval_s):
            more = False
            with self.guard("Collecting from the nodes"):
                self._read_probes(0.0)
                more = self._fleet.tend(
                    self._wanted() | self._monitor.reserved, self._monitor.alive
                )
                self._name_gpus()
                self._relay.tend()
                while self._flushes:
                    fetched, deadline = self._flushes.pop(0)
                    if self._fleet.fetch_all(deadline):
                        fetched.set()
        with contextlib.closing(self._relay):
            self._relay.quota.stop_waiting_in(self._deadline.remaining_s / 3)
            self._read_probes(min(1.0, self._deadline.remaining_s))
            self._fleet.close(self._wanted(), self._monitor.alive, self._deadline)
            self._name_gpus()
        self._has_all_journals.set()

    def _wanted(self) -> set[str]:
        nodes = set(self._placed.values())
        self._placed = {run: node for run, node in self._placed.items() if not run.ended}
        return nodes

    def _read_probes(self, wait_s: float) -> None:
        asked = list(self._probes)
        ready = [one for one in asked if isinstance(one, _Known)]
        if (refs := [one for one in asked if one not in ready]) and ray.is_initialized():
            ready += ray.wait(refs, num_returns=len(refs), timeout=wait_s)[0]
        for one in ready:
            run = self._probes.pop(one)
            try:
                where = one.where if isinstance(one, _Known) else ray.get(one)
            except RayError as error:  # It died first, which Ray reports as the trial's failure.
                log.debug("otel_ml: %s did not say where it runs: %s", run.subject.trial, error)
                continue
            node, ids = where["node_id"], where["gpu_ids"]
            more = {"node_id": node, "node_ip": where["node_ip"], "gpu_ids": ids}
            run.update(
                launch=where["launch"],
                host=where["host"],
                pid=where["pid"],
                attributes={**run.info.attributes, **clean(more)},
            )
            self._placed[run] = node
            if ids and self._settings.sample_interval_s:
                self._gpu_ids[run] = (node, ids, time.monotonic() + GPUS_AWAITED_S)

    def _name_gpus(self) -> None:
        """Ray numbers GPUs, samples carry UUIDs, and the node's agent knows both."""
        for run, (node, ids, until) in list(self._gpu_ids.items()):
            if cards := self._fleet.gpus.get(node):
                held = (c for c in cards for id in ids if id == c["index"] or _names(id, c["uuid"]))
                run.update(gpus=list(held))
            if cards or time.monotonic() > until:
                del self._gpu_ids[run]


@dataclasses.dataclass(eq=False)
class _Known:
    where: dict[str, Any]


def _names(id: str, uuid: str) -> bool:
    return not id.isdecimal() and uuid.startswith(id)


def _is_usable(target: Any) -> bool:
    try:
        registry.open_one(target, LatestValues(), for_job=True).close()
    except ConfigError:
        return False
    return True
