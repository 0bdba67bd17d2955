"""The thread that records what made a run."""

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from otel_ml._base.timing import Deadline, begin_work
from otel_ml._collect.provenance import diff, machine, packages, repository
from otel_ml._collect.provenance.command import ProcessCommand
from otel_ml._collect.sampler import SampleCollector
from otel_ml._model.provenance import Provenance, ProvenancePart
from otel_ml._model.records import RunKey
from otel_ml._record.extensions import Collector
from otel_ml._record.run import ActiveRun
from otel_ml._record.session import Session

# How long `stop` waits for git, and then for the rest.
PATIENCE_S = 2.0
_GRACE_S = 0.25
_LOOK_S = 1.0
_USUAL_RANKS_ON_NODE = 8

_Found = TypeVar("_Found")

# A script runs the code that it loaded, however often it calls `init` while its files are edited.
_found_earlier: dict[Hashable, Any] = {}


class ProvenanceCollector(Collector):
    def __init__(self, session: Session) -> None:
        self._session, self._writer = session, session.writer
        self._capture = session.options.capture
        self._subject: RunKey | None = None
        self._run: ActiveRun | None = None
        self._time_ns = 0
        self._parts: dict[ProvenancePart, Mapping[str, Any]] = {}
        self._shared: set[ProvenancePart] = set()
        self._thread: threading.Thread | None = None
        self._stopping, self._give_up = threading.Event(), threading.Event()
        self._stopped = False

    def start(self, subject: RunKey | None) -> None:
        self._subject = subject
        self._run = next((run for run in self._writer.runs if run.subject == subject), None)
        self._time_ns = self._run.start_ns if self._run else time.time_ns()
        with self._writer.health.guard("Noting what made the run"):
            arguments = (ProcessCommand.of_this_process(),)
            name = "otel_ml-provenance"
            thread = threading.Thread(target=self._work, args=arguments, name=name, daemon=True)
            thread.start()
            self._thread = thread

    def stop(self, deadline: Deadline) -> None:
        """A thread that hangs on a network disk is left behind, and records nothing if it wakes."""
        self._stopping.set()
        try:
            if self._thread:
                self._thread.join(min(PATIENCE_S, deadline.remaining_s / 3))
                self._give_up.set()
                self._thread.join(min(_GRACE_S, deadline.remaining_s / 3))
        finally:
            self._give_up.set()
            self._stopped = True

    def _work(self, invocation: ProcessCommand) -> None:
        begin_work()
        for step in self._steps():
            with self._writer.health.guard("Noting what made the run"):
                step(invocation)
        is_last = False
        while not is_last:
            is_last = self._stopping.is_set()
            with self._writer.health.guard("Noting what made the run"):
                self._take_gpus()
                self._share_with_other_trials()
            self._stopping.wait(_LOOK_S)

    def _steps(self) -> list[Callable[[ProcessCommand], None]]:
        steps: list[Callable[[ProcessCommand], None]] = []
        if "provenance" in self._capture:
            steps.append(self._take_process)
        if self._speaks_for_node():
            steps.append(self._take_code)
            if "provenance" in self._capture:
                steps.append(self._take_packages)
        return steps

    def _speaks_for_node(self) -> bool:
        """A thousand ranks must not all search one network disk, or all store the same lists."""
        if self._run is None or self._run.subject.rank == 0:
            return True
        place = self._session.options.sampler
        seems_alone = place.get("local_world_size", 1) == 1
        if seems_alone and (self._run.info.world_size or 1) > 1:  # Or the launcher does not say.
            return self._run.subject.rank % _USUAL_RANKS_ON_NODE == 0
        return not place.get("local_rank")

    def _take_process(self, invocation: ProcessCommand) -> None:
        self._record("process", invocation.describe())
        self._record("machine", machine.describe())

    def _take_code(self, invocation: ProcessCommand) -> None:
        folder = invocation.code_folder()
        if (root := folder and repository.find_root(folder)) is None:
            return
        how = (invocation.environment, self._give_up)
        found = self._once(invocation, ("git", root), lambda: repository.read(root, *how))
        self._record("git", found.describe(self._session.options.directory))
        if "diff" in self._capture:
            changes = self._once(invocation, ("diff", root), lambda: diff.read(found, *how))
            if changes:
                self._record("diff", changes)

    def _take_packages(self, invocation: ProcessCommand) -> None:
        path = invocation.import_path
        self._record("packages", self._once(invocation, path, lambda: packages.versions(path)))

    def _take_gpus(self) -> None:
        """The sampler finds them, on the thread that may hang in the driver."""
        if "provenance" in self._capture and "gpus" not in self._parts:
            for extension in self._session.extensions:
                if isinstance(extension, SampleCollector) and extension.gpu_setup:
                    self._record("gpus", extension.gpu_setup)

    def _share_with_other_trials(self) -> None:
        """Those of `ctx.trial()` get one copy between them, which is about no trial."""
        if self._run and self._run.info.has_trials:
            for part in [part for part in self._parts if part not in self._shared]:
                self._shared.add(part)
                self._submit(part, None)

    def _once(
        self, invocation: ProcessCommand, key: Hashable, find: Callable[[], _Found]
    ) -> _Found:
        if invocation.script is None:  # In a notebook, code and packages change between trials.
            return find()
        found: _Found = _found_earlier[key] if key in _found_earlier else find()
        if not self._give_up.is_set():
            _found_earlier[key] = found
        return found

    def _record(self, part: ProvenancePart, body: Mapping[str, Any]) -> None:
        self._parts[part] = body
        self._submit(part, self._subject)

    def _submit(self, part: ProvenancePart, subject: RunKey | None) -> None:
        if not self._stopped:
            origin, body = self._writer.origin, self._parts[part]
            self._writer.submit(Provenance.of(origin, subject, self._time_ns, part, body))
