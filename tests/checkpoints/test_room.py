"""A store with room for `keep` + 1 takes the next commit, whatever became of the last one."""

import contextlib
import errno
import os
import signal
import subprocess
import sys

import pytest

import otel_ml
from otel_ml._base import process
from otel_ml._checkpoints import beat
from otel_ml._storage import s3
from otel_ml._storage.folder import FolderStorage
from support.checkpoints import restored, s3_in_soak, save, start

SIZE = 100_000
# It dies, or waits for a line, once the named method has been called with the text in an argument.
JOB = """
    import os, sys, otel_ml
    from otel_ml._base import process
    from otel_ml._checkpoints import beat
    from otel_ml._storage import folder, s3

    uri, size, machine, method, text, then = sys.argv[1:]
    beat.BEAT_S, s3.PART_BYTES = 0.05, 5 << 20
    if machine == "another":
        process._machine = lambda: machine
    kind = s3.S3Storage if uri.startswith("s3:") else folder.FolderStorage
    original = getattr(kind, method)

    def interrupted(*given, **named):
        result = original(*given, **named)
        if text in str(given[1:3]):
            if then == "die":
                os.kill(os.getpid(), 9)
            print("waiting")
            input()
        return result

    setattr(kind, method, interrupted)
    store = otel_ml.Checkpoints(uri, keep=2)
    with otel_ml.init("e", "t", checkpoints=store, sample_interval_s=0) as ctx:
        with ctx.checkpoint(step=3) as into:
            (into / "model").write_text("3" * int(size))
"""


def fill(place, monkeypatch, size=SIZE):
    place.limit(3 * size + 10_000, monkeypatch)
    with start(place.uri, keep=2) as ctx:
        save(ctx, 1, "1" * size)
        save(ctx, 2, "2" * size)


@pytest.mark.parametrize(
    ("machine", "method", "text", "kept"),
    [
        ("this", "upload", "/model", [2, 4]),
        ("another", "upload", "/model", [2, 4]),
        ("this", "write", ".json", [3, 4]),
        ("this", "delete", ".json", [3, 4]),
    ],
)
@s3_in_soak
def test_the_commit_after_a_kill_succeeds(
    place, script, monkeypatch, tmp_path, quick_beats, machine, method, text, kept
):
    fill(place, monkeypatch)
    assert script(JOB, place.uri, SIZE, machine, method, text, "die").wait() == -signal.SIGKILL

    with start(place.uri, keep=2) as ctx:
        save(ctx, 4, "4" * SIZE, wait=True)

    assert (place.steps(), place.leftovers()) == (kept, [])
    assert not list(tmp_path.rglob("saving-*"))


def test_the_parts_that_a_kill_leaves_in_s3_go_before_the_next_upload(bucket, script, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    fill(bucket, monkeypatch, 6 << 20)
    script(JOB, bucket.uri, 6 << 20, "this", "_call", "upload_part", "die").wait()
    assert bucket.unfinished_uploads()

    with start(bucket.uri, keep=2) as ctx:
        save(ctx, 4, "4" * (6 << 20), wait=True)

    assert (bucket.steps(), bucket.leftovers()) == ([2, 4], [])


def test_an_oversized_checkpoint_frees_its_room_at_once_and_costs_no_other(place, monkeypatch):
    fill(place, monkeypatch)
    with start(place.uri, keep=2) as ctx:
        with (
            pytest.raises(otel_ml.CheckpointError, match=r"No (space|room).*Its files are in"),
            ctx.checkpoint(step=3, wait=True) as folder,
        ):
            (folder / "fits").write_text("3" * SIZE)
            (folder / "too much").write_text("3" * SIZE)
        assert [key.rpartition(".")[2] for key in place.leftovers()] == ["pending"]
        assert place.steps() == [1, 2]
        save(ctx, 4, "4" * SIZE, wait=True)

    assert (place.steps(), place.leftovers()) == ([2, 4], [])


@s3_in_soak
def test_a_damaged_checkpoint_gives_up_its_room(place, monkeypatch):
    fill(place, monkeypatch)
    with start(place.uri) as ctx:
        save(ctx, 3, "3" * SIZE)
    key = place.key("-step3-", "/model")
    place.put(key, None)
    place.put(key, b"x" * SIZE)

    with start(place.uri, keep=2) as ctx:
        assert ctx.latest_checkpoint().step == 2
        save(ctx, 4, "4" * SIZE, wait=True)

    assert place.steps() == [2, 4]


def test_a_disk_with_no_byte_free_is_cleaned_up(tmp_path, monkeypatch):
    with start("store") as ctx:
        save(ctx, 1)
        save(ctx, 2)
    write = FolderStorage.write

    def write_if_there_is_room(*given):
        if list(tmp_path.glob("store/*/*/*-step1-*/model")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*given)

    monkeypatch.setattr(FolderStorage, "write", write_if_there_is_room)
    with start("store", keep=1) as ctx:
        save(ctx, 3)

    assert ctx.latest_checkpoint().step == 3


@pytest.mark.parametrize("machine", ["this", "another"])
@s3_in_soak
def test_the_upload_of_a_live_process_is_left_alone(place, script, monkeypatch, machine):
    monkeypatch.setattr(beat, "BEAT_S", 0.05)
    monkeypatch.setattr(beat, "SILENCE_S", 120)
    job = script(JOB, place.uri, 1, machine, "upload", "/model", "wait")
    assert job.stdout.readline() == "waiting\n"

    with start(place.uri, directory="otel-ml-data" if machine == "this" else "elsewhere") as ctx:
        save(ctx, 4)
    errors = job.communicate("\n")[1]

    assert job.returncode == 0, errors
    assert (place.steps(), place.leftovers()) == ([3, 4], [])
    assert place.get(place.key("-step3-", "/model")) == b"3"


@s3_in_soak
def test_a_process_that_was_silent_for_too_long_commits_nothing(place, script, quick_beats):
    job = script(JOB, place.uri, 1, "another", "upload", "/model", "wait")
    assert job.stdout.readline() == "waiting\n"
    job.send_signal(signal.SIGSTOP)

    with start(place.uri, directory="elsewhere") as ctx:
        save(ctx, 4)
    job.send_signal(signal.SIGCONT)

    assert "cleared the upload away" in job.communicate("\n")[1]
    assert place.steps() == [4]


def test_a_kill_during_a_download_leaves_nothing_behind(bucket, script, tmp_path):
    with start(bucket.uri) as ctx:
        save(ctx, 1)
    job = JOB.replace("with ctx.checkpoint(step=3) as into", "if into := ctx.latest_checkpoint()")
    assert script(job, bucket.uri, 1, "this", "download", "/model", "die").wait() == -signal.SIGKILL

    with start(bucket.uri) as ctx:
        last = ctx.latest_checkpoint()

    assert (restored(last), os.listdir(last.path)) == ((1, "1"), ["model"])
    assert not list(tmp_path.rglob("saving-*"))


@pytest.mark.parametrize("is_visible", [True, False])
def test_the_folder_that_another_rank_saves_into_is_left_alone(monkeypatch, is_visible):
    if not is_visible:
        monkeypatch.setattr(process, "is_alive", lambda _: None)
    with start("store", rank=1, world_size=2) as one, contextlib.ExitStack() as saving:
        (saving.enter_context(one.checkpoint(step=1, sharded=True)) / "1").touch()
        with start("store", rank=0, world_size=2) as zero:
            with zero.checkpoint(step=1, sharded=True) as folder:
                (folder / "0").touch()
            saving.close()

    assert sorted(os.listdir(zero.latest_checkpoint().path)) == ["0", "1"]


def test_on_a_real_disk_that_also_holds_the_folders_being_saved(tmp_path):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=13m tmpfs disk"
    if subprocess.run(f"unshare -rm {mount}", shell=True).returncode:
        pytest.skip("this user cannot mount a tmpfs in a namespace of their own")
    (tmp_path / "job.py").write_text(
        """if True:
        import os, sys, otel_ml
        from otel_ml._storage.folder import FolderStorage

        if sys.argv[1] == "die":
            FolderStorage.upload = lambda *_: os.kill(os.getpid(), 9)
        store = otel_ml.Checkpoints("disk/store", keep=2)
        with otel_ml.init("e", "t", directory="disk", checkpoints=store) as ctx:
            for _ in range(4):
                with ctx.checkpoint(step=0) as folder:
                    (folder / "model").write_bytes(bytes(4 << 20))
        print(len(os.listdir("disk/store/experiment=e/trial=t")))
        """
    )
    lives = f'{mount}; for fate in live die live; do "$0" job.py $fate; echo $?; done'

    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", lives, sys.executable], capture_output=True, text=True
    )

    assert done.stdout.split() == ["4", "0", "137", "4", "0"], done.stderr
