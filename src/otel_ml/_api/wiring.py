"""Puts a session together. `init` and the Ray callbacks both come through here."""

from collections.abc import Iterator
from pathlib import Path

from otel_ml._base.health import Health
from otel_ml._collect.provenance.collector import ProvenanceCollector
from otel_ml._collect.sampler import SampleCollector
from otel_ml._collect.stacks.collector import StackCollector
from otel_ml._destinations import registry
from otel_ml._destinations.latest import LatestValues
from otel_ml._hooks.install import install
from otel_ml._ray import worker as ray_worker
from otel_ml._record.extensions import Extension
from otel_ml._record.session import Options, Session
from otel_ml._ship.delivery import Delivery


def open_session(options: Options) -> Session:
    """Raises ConfigError, and then leaves nothing running. `collect` starts the collectors."""
    latest = LatestValues()

    def ship(folder: Path, health: Health) -> Delivery:
        destinations = registry.open_all(options.send_to, latest)
        return Delivery(folder, options.directory, destinations, health, in_job=True)

    session = Session(options, ship)
    session.takers += ray_worker.takers_of(options.directory)
    try:
        for extension in _extensions(session, latest):
            session.add(extension)
    except BaseException:
        session.close(0)
        raise
    install(options.capture)
    return session


def _extensions(session: Session, latest: LatestValues) -> Iterator[Extension]:
    """The list of collectors and listeners. One that is large is imported only if it is used."""
    options = session.options
    if options.sample_interval_s > 0:
        yield SampleCollector(session)
    if options.capture & {"stacks", "gc"}:
        yield StackCollector(session, on_stall=lambda: None)
    if options.capture & {"provenance", "diff"}:
        yield ProvenanceCollector(session)
    if latest.wanted:
        yield latest
    if options.alarms:
        from otel_ml._alarms.live import LiveAlarms

        yield LiveAlarms(session)
    if options.checkpoints is not None:
        from otel_ml._checkpoints.manager import CheckpointManager

        yield CheckpointManager(options.checkpoints, session)
