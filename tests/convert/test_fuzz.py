"""Seeded damage to each kind of log. A hang trips the suite's timeout."""

import gzip
import json
import random
import shutil

import pytest
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

import otel_ml
from support.importing import ARCHIVE, archive_bytes, do_import, new_values, scalars, series, write

TUNE = {"training_iteration": 1, "time_total_s": 1.5, "pid": 3, "hostname": "h", "done": False}
TUNE |= {
    "iterations_since_restore": 1,
    "config": {"lr": 0.1},
    "a": {"loss": 0.5},
    "timestamp": 17e8,
}
HISTORY = [{"step": step, "epoch": step / 2, "loss": 0.5} for step in (1, 2, 3, 1)]
TEXTS = {
    "h.csv": 'Title\nepoch,step,date,split,fold,loss\n0,1,2024-01-02 03:04:05,val,0,"1,000.5"\n'
    + "1,2,02.01.2024,val,0,nan\n1,1,2024-01-02T03:04:05+01:00,train,1,0.5\n",
    "de.csv": "Step;name;value;Wall time\n1;loss;0,5;1700000000,5\n2;loss;1.000,25;1700000001\n",
    "progress.csv": "loss,training_iteration,trial_id,config/lr\n0.5,1,a,0.1\n0.4,2,a,0.1\n",
    "result.json": "".join(json.dumps(TUNE | {"training_iteration": n}) + "\n" for n in (1, 2, 1)),
    "m.jsonl": "".join(json.dumps(row | {"run": "a", "mode": "val"}) + "\n" for row in HISTORY),
    "columns.json": json.dumps({"history": {"loss": [1, 2], "epoch": [0, 1]}}, indent=1),
    "trainer_state.json": json.dumps({"log_history": HISTORY, "trial_params": {"a": 1}}, indent=1),
    "job.log": "Namespace(lr=0.1, n=3)\n2024-01-02 03:04:05,678 Epoch 1/3\n"
    + "step 1,000 loss=0.5 val acc: 93% time=1700000000\n\x1b[1mstep=2 loss=tensor(1e-3)\n",
    "hparams.yaml": "a: &x !!python/tuple [1, 2]\nb: {c: *x, d: 2024-01-02}\n",
    "error.txt": "Failure # 1\nValueError: no\n",
}
PIECES = [
    *(bytes([byte]) for byte in b"\0\r\n\t \"',;.:=-{}[]()\\/%\xff"),
    *(b"nan", b"-inf", b"1e999", b"9" * 30, b"9" * 5000, b"null", b"true", b"[]", b"{}", b'""'),
    *(b"\\ud800", b"\xef\xbb\xbf", b"\xff\xfe", b"step", b"epoch", b"9999-99-99", b"[" * 2000),
    *(text.encode() for text in ("²", "٣", "１", "ſ", "İ", "\u2028", "\x85")),
]


def mutate(data, rng):
    for _ in range(rng.choice((1, 1, 2, 3, 8))):
        at = rng.randrange(len(data) + 1)
        end = at + rng.choice((0, 0, 1, 1, 3, 20, len(data)))
        other = rng.randrange(len(data) + 1)
        filler = rng.choice((rng.choice(PIECES), rng.randbytes(1), b"", data[other : other + 30]))
        data = data[:at] + filler + data[end:]
    return data


def write_events(folder, rng):
    events = scalars("loss", (1, 2, 1))
    events.append(event_pb2.Event(step=3))
    for dtype in (types_pb2.DT_HALF, types_pb2.DT_DOUBLE):
        value = events[-1].summary.value.add(tag="t", tensor={"dtype": dtype, "half_val": [1]})
    value.metadata.plugin_data.plugin_name = "hparams"
    value.metadata.plugin_data.content = b"\x1a\x0b\x0a\x09\x0a\x01a\x12\x04\x1a\x02hi"
    path = write(f"{folder}/events.out.tfevents.1.h.1.0", b"")
    # Damage under a good checksum reaches the decoder; damage to the file tests the framing.
    with path.open("wb") as file:
        for data in (event.SerializeToString() for event in events):
            RecordWriter(file).write(mutate(data, rng) if rng.random() < 0.5 else data)
    if rng.random() < 0.5:
        path.write_bytes(mutate(path.read_bytes(), rng))


@pytest.mark.parametrize("rounds", [1, pytest.param(20, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", [*TEXTS, "h.csv.gz", "events"])
def test_damaged_logs_import_the_same_twice_and_read_back(name, rounds):
    for seed in range(rounds):
        rng = random.Random(f"{name} {seed}")
        for folder in (f"logs/{number}" for number in range(200)):
            if name == "events":
                write_events(folder, rng)
            elif name.endswith(".gz"):
                write(f"{folder}/{name}", mutate(gzip.compress(b"step,a\n1,2\n", mtime=0), rng))
            else:
                write(f"{folder}/{name}", mutate(TEXTS[name].encode(), rng))
            if name in ("hparams.yaml", "error.txt"):
                write(f"{folder}/metrics.csv", "step,loss\n0,1\n")

        written = new_values(do_import("logs"))
        before = archive_bytes()
        do_import("logs")

        archive = otel_ml.read(ARCHIVE)
        assert archive.metrics().num_rows == written > 0
        assert archive.trials().num_rows and not archive.problems
        assert archive_bytes() == before
        for folder in ("logs", ARCHIVE):
            shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["h.csv", "m.jsonl", "result.json", "job.log"])
def test_a_log_imported_at_every_length_ends_with_all_its_values(name):
    data = TEXTS[name].encode()
    do_import(write(f"whole/{name}", data), "--directory", "expected")
    write("logs/other.log", "other=1\n")

    for end in [*sorted(random.Random(name).sample(range(len(data)), 25)), len(data)]:
        write(f"logs/{name}", data[:end])
        do_import("logs")
        assert new_values(do_import("logs")) == 0

    found = series()
    assert all(set(points) <= set(found[n]) for n, points in series(archive="expected").items())


@pytest.mark.parametrize("unit", ["a", "1", "1,", " ", "a=", "a= ", "1.", '"', "[", "step ", "\r"])
def test_a_long_run_of_one_thing_does_not_hang(unit):
    long = unit * (90_000 // len(unit))
    for name, head in (("a.log", "loss=1"), ("b.csv", "step,loss\n0,1"), ("c.jsonl", '{"loss":1}')):
        write(f"logs/{name}", f"{head}\n{long}\nloss={long}!\n1,{long}!\n")

    assert len(do_import("logs")["trials"]) == 3
