"""The nodes' data under `max_disk_mb`, on its way from a worker through the driver."""

import pathlib
import types

import pytest

import otel_ml
from otel_ml._api.wiring import open_session
from otel_ml._ray.relay import Relay
from otel_ml._record.session import Options
from otel_ml._ship.backlog import find_journals, payloads
from otel_ml._ship.cursor import Place
from support import sweeps
from support.accounts import last_health, points, report


def size_of(folder):
    return sum(path.stat().st_size for path in pathlib.Path(folder).rglob("*.gz"))


def sweep_with_small_journals(folder, url):
    def trainable(config):
        from ray import tune

        from otel_ml._record import quota

        quota.LONGEST_WAIT_S = 120
        with otel_ml.init(max_disk_mb=0.2) as ctx:
            report(ctx, range(5000))
            ctx.flush(300)
        tune.report({"score": 0})
        assert ctx.stats()["dropped"] == {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("otel_ml._record.quota.LONGEST_WAIT_S", 120)
        return sweeps.fit(folder, trainable, callback={"send_to": [url], "max_disk_mb": 0.2})


def test_what_is_archived_makes_room_on_the_worker_and_on_the_driver(driver, receiver, tmp_path):
    statuses = driver.call(sweep_with_small_journals, tmp_path, receiver.url)

    assert list(statuses.values()) == ["TERMINATED"]
    assert len({point for point in points(receiver.folder) if point[0][1:].isdecimal()}) == 50_000
    assert size_of(tmp_path / "sweep" / "otel-ml-data") < 400_000


def relay_a_workers_journal(session):
    with otel_ml.init("e", "t", directory="node", sample_interval_s=0, close_timeout_s=120) as ctx:
        # Room is checked before each batch, so two large ones would both get in.
        for first in range(0, 5000, 1000):
            report(ctx, range(first, first + 1000))
            ctx.flush(60)
    relay = Relay(session)
    (files,) = find_journals(pathlib.Path("node")).values()
    for file in files:
        for payload, _ in payloads(file, Place(), 1, pytest.fail):
            relay.receive(file.signal, payload)
    relay.close()
    session.close()


def small_session():
    return open_session(Options("e", pathlib.Path("driver").absolute(), max_disk_mb=0.2))


def test_with_no_archive_the_driver_counts_each_value_and_keeps_the_ending():
    relay_a_workers_journal(small_session())

    assert len(points("driver")) + last_health("driver")["dropped"]["quota"] == 50_000
    assert otel_ml.read("driver").trials()["status"].to_pylist() == ["finished"]
    assert otel_ml.read("driver").spans()["name"].to_pylist() == ["trial"]


def test_what_is_in_rays_remote_storage_makes_room(needs_ray, tmp_path, monkeypatch):
    from pyarrow import fs

    from otel_ml._ray.storage import Upload

    session = small_session()
    storage = types.SimpleNamespace(filesystem=fs.LocalFileSystem(), path=str(tmp_path / "remote"))
    upload = Upload(session.options.directory, storage, session.health)
    monkeypatch.setattr(upload, "hurry", upload.copy_changes)
    session.takers.append(upload)

    relay_a_workers_journal(session)
    upload.copy_changes()

    assert len(points("remote")) == 50_000 and size_of("driver") < 400_000
