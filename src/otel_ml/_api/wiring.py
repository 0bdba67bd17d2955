"""Puts a session together. `init` and the Ray callbacks both come through here."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from otel_ml._base.health import Health
from otel_ml._collect.provenance.collector import ProvenanceCollector
from otel_ml._collect.sampler import SampleCollector
from otel_ml._collect.stacks.collector import StackCollector
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._helper.collector import HelperCollector
from otel_ml._helper.compaction_request import CompactionRequest
from otel_ml._helper.remote_shipper import shipper_for_job
from otel_ml._hooks.install import install
from otel_ml._ray import worker as ray_worker
from otel_ml._record.extensions import Collector, Extension
from otel_ml._record.session import Options, Session
from otel_ml._ship.delivery import Delivery


def open_session(options: Options) -> Session:
    """Raises ConfigError, and then leaves nothing running. `collect` starts the collectors."""
    return Wiring(options).session


class Wiring:
    """A session with all that its options ask for. Raises ConfigError."""

    def __init__(self, options: Options) -> None:
        self._latest, self._changing = LatestValues(), threading.Lock()
        self._delivery: Delivery | None = None
        self._added: dict[Hashable, Extension] = {}

        def ship(folder: Path, health: Health) -> Delivery:
            destinations = registry.open_all(options.send_to, self._latest, for_job=True)
            make = functools.partial(shipper_for_job, self._latest, options.close_timeout_s)
            self._delivery = Delivery(
                folder, options.directory, destinations, health, make_shipper=make
            )
            return self._delivery

        self.session = Session(options, ship)
        self.session.takers += ray_worker.takers_of(options.directory)
        self.helper = HelperCollector(self.session)
        try:
            self._match_options()
        except BaseException:
            self.session.close(0)
            raise

    def change(self, options: Options) -> None:
        """For `otel-ml run`, whose sessions open before the script has said what it wants.

        Destinations and listeners are only ever added.
        """
        with self._changing:
            session, before = self.session, list(self.session.options.send_to)
            targets = before + [one for one in options.send_to if one not in before]
            if self._delivery and session.is_open:
                opened = registry.open_all(
                    targets, self._latest, already_open=len(before), for_job=True
                )
                session.takers += self._delivery.add(opened)
            session.set_options(dataclasses.replace(options, send_to=targets))
            self.helper.refresh()
            self._match_options()

    def _match_options(self) -> None:
        wanted = self._wanted()
        for key, extension in list(self._added.items()):
            if key not in wanted and isinstance(extension, Collector):
                self.session.remove(extension)
                del self._added[key]
        for key, make in wanted.items():
            if key not in self._added:
                self._added[key] = make()
                self.session.add(self._added[key])
        install(self.session.options.capture)

    def _wanted(self) -> dict[Hashable, Callable[[], Extension]]:
        """The list of collectors and listeners. Each key holds the options that it is made from."""
        session, options = self.session, self.session.options
        wanted: dict[Hashable, Callable[[], Extension]] = {}
        if (interval_s := options.sample_interval_s) > 0:
            devices = str(options.sampler), os.environ.get("CUDA_VISIBLE_DEVICES")
            wanted["samples", interval_s, devices] = lambda: SampleCollector(session)
        if sampled := options.capture & {"stacks", "gc"}:
            wanted[sampled] = lambda: StackCollector(session, on_stall=self.helper.dump_workers)
        if described := options.capture & {"provenance", "diff"}:
            wanted[described] = lambda: ProvenanceCollector(session)
        if options.capture & {"stacks", "console", "exits"}:
            wanted["helper"] = lambda: self.helper
        if options.compact_interval_s:
            wanted["compaction", len(options.send_to)] = lambda: CompactionRequest(session)
        if self._latest.wanted and not options.on_standby:
            wanted["latest"] = lambda: self._latest
        if options.alarms:
            wanted["alarms", repr(options.alarms)] = lambda: _alarms(session)
        if options.checkpoints is not None:
            wanted["checkpoints"] = lambda: _checkpoints(session)
        return wanted


# These are large, and are imported only if they are used.
def _alarms(session: Session) -> Extension:
    from otel_ml._alarms.live import LiveAlarms
    from otel_ml._api.inquiry import Inquiry, Question

    def inquire(experiment: str, trials: Sequence[str], timeout_s: float) -> Inquiry:
        options = session.options
        is_driver = options.alarm_flush is not None  # It gathers the records of every node.
        question = Question(
            str(options.directory), experiment, trials, needs_every_rank=not is_driver
        )
        return Inquiry(question, timeout_s)

    return LiveAlarms(session, inquire)


def _checkpoints(session: Session) -> Extension:
    from otel_ml._checkpoints.manager import CheckpointManager

    return CheckpointManager(session.options.checkpoints, session)
