"""Every rank saves into one checkpoint. Each has a disk of its own, and most share this process."""

import contextlib
import json
import os
import threading

import pytest

import otel_ml
from otel_ml._storage.folder import FolderStorage
from support import terminal, wait_for
from support.checkpoints import s3_in_soak, save, start

# It saves the steps that it reads, and names each once its block has ended.
RANK = """
    import sys, otel_ml
    from otel_ml._base import process

    uri, rank, machine = sys.argv[1:]
    if machine == "another":
        process._machine = lambda: f"node{rank}"
    with otel_ml.init("e", "t", checkpoints=uri, rank=int(rank), world_size=2) as ctx:
        for line in sys.stdin:
            with ctx.checkpoint(step=int(line), sharded=True) as folder:
                (folder / f"rank{rank}").write_text("old")
            print(line, end="")
"""


@pytest.fixture
def join():
    """Start one rank. It is closed when the test ends."""
    started = []

    def one(uri, rank, size=2, **options):
        started.append(start(uri, rank=rank, world_size=size, directory=f"node{rank}", **options))
        return started[-1]

    yield one
    for ctx in started:
        ctx.close()


@pytest.fixture
def job(join):
    return lambda uri, size=2, **options: [join(uri, r, size, **options) for r in range(size)]


def shard(ctx, step, text=None, files=None, wait=False, **metrics):
    files = {f"rank{ctx.rank}": text or str(step)} if files is None else files
    with ctx.checkpoint(step=step, metrics=metrics, wait=wait, sharded=True) as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content)


def together(ranks, action):
    """What each rank raises, as text, when all act at once."""
    errors = [None] * len(ranks)

    def act(index):
        try:
            action(ranks[index])
        except Exception as error:
            errors[index] = f"{type(error).__name__}: {error}"

    threads = [threading.Thread(target=act, args=[index]) for index in range(len(ranks))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return errors


def commit(ranks, step, text=None):
    assert together(ranks, lambda ctx: shard(ctx, step, text, wait=True)) == [None] * len(ranks)


def latest(ctx):
    last = ctx.latest_checkpoint()
    files = (path for path in last.path.rglob("*") if path.is_file())
    return last.step, {path.relative_to(last.path).as_posix(): path.read_text() for path in files}


def tell(process, step):
    print(step, file=process.stdin, flush=True)
    assert process.stdout.readline() == f"{step}\n"


def has_posted(place, rank, step):
    key = f"experiment=e/trial=t/ranks/{rank}"
    return key in place.listing() and json.loads(place.get(key))["turn"] == [step, 0]


def test_every_rank_of_any_job_restores_the_files_of_all(place, job):
    ranks = job(place.uri, 4)
    # As DeepSpeed lays them out. One rank has nothing to save, and all the others one same file.
    own = [{f"tag/zero_{rank}.pt": str(rank), "config": "same"} for rank in range(3)] + [{}]
    own[0]["latest"] = "tag"
    for ctx in reversed(ranks):
        shard(ctx, 7, files=own[ctx.rank])
    whole = (7, own[0] | own[1] | own[2])

    assert [latest(ctx) for ctx in ranks] == [whole] * 4
    assert together(ranks, lambda ctx: ctx.close()) == [None] * 4
    for size in (1, 2):
        assert [latest(ctx) for ctx in job(place.uri, size)] == [whole] * size
    manifest = json.loads(place.get(place.key("-step7-", ".json")))
    assert (manifest["format"], {f["path"] for f in manifest["files"]}) == (1, set(whole[1]))
    assert not place.leftovers()
    assert "/000001-step7-" in terminal.run("show", "node0", "t", columns=400).out


@s3_in_soak
def test_with_one_rank_it_is_a_plain_checkpoint(place, job):
    (ctx,) = job(place.uri, 1)
    shard(ctx, 1, wait=True)

    assert latest(ctx) == (1, {"rank0": "1"})
    assert len(place.listing()) == 2


def test_a_rank_needs_the_size_of_its_job(join):
    with pytest.raises(otel_ml.ConfigError, match=r"rank 1 of 1.*world_size"):
        shard(join("store", 1, size=1), 1)


@s3_in_soak
def test_keep_and_by_count_whole_checkpoints_with_any_ranks_metrics(place, job, said):
    zero, one = job(place.uri, keep=1, by="acc")
    for step, acc in enumerate([0.1, 0.9, 0.3, 0.2]):
        shard(zero, step, lr=0)
        shard(one, step, lr=1, acc=acc)

    assert one.best_checkpoint().metrics == zero.best_checkpoint().metrics == {"lr": 0, "acc": 0.9}
    assert (place.steps(), place.leftovers()) == ([1, 3], [])
    assert said("ranks last") == []


@s3_in_soak
def test_the_same_step_twice_and_plain_checkpoints_between(place, job):
    zero, one = job(place.uri)
    shard(one, 5, "first")
    shard(one, 5, "second")
    shard(zero, 5, "first")
    save(zero, 5)
    shard(zero, 5, "second")

    assert latest(zero) == latest(one) == (5, {"rank0": "second", "rank1": "second"})
    assert place.steps() == [5, 5, 5]


@pytest.mark.parametrize("ahead", [0, 1])
@s3_in_soak
def test_a_rank_that_is_far_ahead_takes_no_room_in_the_store(place, job, monkeypatch, said, ahead):
    place.limit(2 * 200_000 + 20_000, monkeypatch)
    ranks = job(place.uri, keep=1)

    def train(ctx):
        if ctx.rank != ahead:
            wait_for(lambda: said("waiting for the checkpoint of step 0"))
            assert place.leftovers() == []
        for step in range(4):
            shard(ctx, step, str(step) * 100_000)
        ctx.close()

    assert together(ranks, train) == [None, None]
    assert (place.steps(), place.leftovers()) == ([3], [])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"rng": "1"}, {"rng": "22"}, "ranks 0 and 1 both saved 'rng'"),
        ({"rng": "1"}, {"rng": "2"}, "ranks 0 and 1 both saved 'rng'"),
        ({"a": "1"}, {"a/b": "1"}, "ranks 0 and 1 both saved 'a'"),
        ({}, {}, "no rank saved anything"),
    ],
)
@s3_in_soak
def test_files_that_make_no_one_folder_fail_on_every_rank(place, job, first, second, message):
    ranks = job(place.uri)

    errors = together(ranks, lambda ctx: shard(ctx, 1, files=[first, second][ctx.rank], wait=True))

    assert all(message in error and ("files are in" in error) == bool(first) for error in errors)
    commit(ranks, 2)
    assert (place.steps(), place.leftovers()) == ([2], [])


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("broken", [0, 2])
@s3_in_soak
def test_a_block_that_raises_costs_all_ranks_that_checkpoint_only(
    place, job, quick_beats, tmp_path, broken, is_first
):
    ranks = job(place.uri, 3)
    if not is_first:
        commit(ranks, 1)

    def fail(ctx):
        with ctx.checkpoint(step=2, wait=True, sharded=True) as folder:
            (folder / f"half{ctx.rank}").touch()
            if ctx.rank == broken:
                raise MemoryError

    errors = together(ranks, fail)

    assert errors.pop(broken) == "MemoryError: "
    assert all(f"on rank {broken}, saving raised MemoryError" in error for error in errors)
    assert not list(tmp_path.rglob("half*"))
    commit(ranks, 2)
    assert place.steps() == ([2] if is_first else [1, 2])


def test_an_earlier_failure_is_raised_after_the_block_so_that_no_rank_leaves_it_out(job):
    zero, one = job("store")
    shard(zero, 1, files={"same": "0"})
    shard(one, 1, files={"same": "1"})
    wait_for(lambda: zero.stats()["errors"] and one.stats()["errors"])

    errors = together([zero, one], lambda ctx: shard(ctx, 2))

    assert all("step 1 was not committed" in error for error in errors)
    assert latest(zero) == (2, {"rank0": "2", "rank1": "2"})


@pytest.mark.parametrize("eager", [0, 1])
@s3_in_soak
def test_a_step_that_one_rank_alone_saves_is_given_up(place, job, eager):
    ranks = job(place.uri)
    shard(ranks[eager], 1)

    errors = together(ranks, lambda ctx: shard(ctx, 2, wait=True))

    assert f"rank {1 - eager} did not save it, and went on to step 2" in errors.pop(eager)
    assert (errors, place.steps()) == ([None], [2])


@pytest.mark.parametrize("large", [0, 1])
def test_an_oversized_shard_does_not_block_the_next_checkpoint(place, job, monkeypatch, large):
    place.limit(2 * 200_000 + 20_000, monkeypatch)
    ranks = job(place.uri, keep=1)
    commit(ranks, 1, "1" * 100_000)
    sizes = {large: 500_000, 1 - large: 100_000}

    errors = together(ranks, lambda ctx: shard(ctx, 2, "2" * sizes[ctx.rank], wait=True))

    assert all("No space" in error or "No room" in error for error in errors)
    assert place.steps() == [1]
    commit(ranks, 3, "3" * 100_000)
    assert (place.steps(), place.leftovers()) == ([3], [])


def test_a_slow_upload_is_not_taken_for_a_dead_rank(job, monkeypatch, quick_beats):
    ranks, upload, beats = job("store", rank_timeout_s=3), FolderStorage.upload, set()
    note = "store/experiment=e/trial=t/ranks/1"

    def slowly(storage, source, key):
        while source.name == "rank1" and len(beats) < 80:  # Over 4 s.
            beats.add(wait_for(lambda: {os.stat(note).st_mtime_ns} - beats, pause_s=0.01).pop())
        return upload(storage, source, key)

    monkeypatch.setattr(FolderStorage, "upload", slowly)
    commit(ranks, 1)


@s3_in_soak
def test_a_rank_that_never_comes_is_named_by_wait_and_by_close(place, join):
    with pytest.raises(otel_ml.CheckpointError, match=r"from ranks 1, 2, 3 for 0\.2 s"):
        shard(join(place.uri, 0, size=4, rank_timeout_s=0.2), 1, wait=True)
    lone = join(place.uri, 3, size=4, trial="other", rank_timeout_s=0.2)
    shard(lone, 1)
    with pytest.raises(otel_ml.CheckpointError, match=r"from rank 0 .*rank_timeout_s"):
        lone.close()

    assert (place.steps(), place.leftovers()) == ([], [])


@s3_in_soak
def test_ranks_that_disagree_on_their_number_commit_nothing(place, join):
    shard(other := join(place.uri, 1, size=3, rank_timeout_s=1), 1)
    wait_for(lambda: has_posted(place, 1, 1))

    with pytest.raises(otel_ml.CheckpointError, match="Rank 1 last had world_size=3"):
        shard(join(place.uri, 0, rank_timeout_s=0.5), 1, wait=True)
    with pytest.raises(otel_ml.CheckpointError, match="from rank 0"):
        other.close()


@pytest.mark.parametrize("gone", [0, 1])
def test_a_rank_that_has_closed_is_not_waited_for(job, gone):
    ranks = job("store", rank_timeout_s=3600)
    commit(ranks, 1)
    ranks[gone].close()

    with pytest.raises(otel_ml.CheckpointError, match=f"rank {gone} closed"):
        shard(ranks[1 - gone], 2, wait=True)


def test_a_job_that_fails_waits_only_briefly_and_keeps_its_own_error(join, quick_beats, said):
    with (
        pytest.raises(ConnectionResetError),
        join("store", 0, rank_timeout_s=3600, close_timeout_s=1) as ctx,
    ):
        shard(ctx, 1)
        raise ConnectionResetError

    assert said("nothing was heard from rank 1 for 1 s")


@pytest.mark.parametrize("dead", [0, 1])
@s3_in_soak
def test_a_rank_that_dies_leaves_the_previous_checkpoint(place, join, script, dead):
    peer, ctx = script(RANK, place.uri, dead, "this"), join(place.uri, 1 - dead, rank_timeout_s=900)
    tell(peer, 1)
    shard(ctx, 1, "old", wait=True)
    tell(peer, 2)
    wait_for(lambda: has_posted(place, dead, 2))
    peer.kill()
    peer.wait()

    with pytest.raises(otel_ml.CheckpointError, match=f"rank {dead} died"):
        shard(ctx, 2, wait=True)
    assert latest(ctx) == (1, {"rank0": "old", "rank1": "old"})


@pytest.mark.parametrize("dead", [0, 1])
@s3_in_soak
def test_the_shard_of_a_dead_attempt_does_not_complete_a_restart(place, join, script, dead):
    peer = script(RANK, place.uri, dead, "another")
    tell(peer, 1)
    wait_for(lambda: has_posted(place, dead, 1))
    peer.kill()
    peer.wait()

    shard(ctx := join(place.uri, 1 - dead), 1, "new")
    wait_for(lambda: has_posted(place, 1 - dead, 1))
    shard(join(place.uri, dead), 1, "new", wait=True)

    assert latest(ctx) == (1, {"rank0": "new", "rank1": "new"})


@pytest.mark.parametrize("survivor", [0, 1])
@s3_in_soak
def test_nor_does_that_of_a_rank_that_has_outlived_its_attempt(place, join, script, survivor):
    old = [script(RANK, place.uri, rank, "another") for rank in (0, 1)]
    for process in old:
        tell(process, 1)
    wait_for(lambda: place.steps() == [1] and not any(has_posted(place, r, 1) for r in (0, 1)))
    old[1 - survivor].kill()
    old[1 - survivor].wait()
    tell(old[survivor], 2)

    shard(ctx := join(place.uri, 1 - survivor), 2, "new")
    assert "restart all ranks together" in old[survivor].communicate()[1]
    shard(join(place.uri, survivor), 2, "new", wait=True)

    assert latest(ctx) == (2, {"rank0": "new", "rank1": "new"})


def test_all_ranks_pass_over_a_damaged_shard_even_one_that_has_a_copy(place, job):
    ranks = job(place.uri)
    commit(ranks, 1)
    commit(ranks, 2)
    assert latest(ranks[0])[0] == 2
    together(ranks, lambda ctx: ctx.close())
    place.put(place.key("-step2-", "/rank1"), b"x")

    assert [latest(ctx)[0] for ctx in job(place.uri)] == [1, 1]


def test_ranks_that_share_a_disk_download_each_file_once(bucket, aws, job):
    ranks = job(bucket.uri)
    commit(ranks, 1)
    together(ranks, lambda ctx: ctx.close())

    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(start(bucket.uri, rank=r, world_size=4)) for r in range(4)]
        assert together(ranks, latest) == [None] * 4

    assert sum(call.path.endswith("/rank1") for call in aws.calls("GetObject")) == 1
