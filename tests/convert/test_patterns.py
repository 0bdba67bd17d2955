"""`--pattern`: the user says exactly what to take from a printed log."""

import pytest

from support.importing import (
    archive_bytes,
    do_import,
    new_values,
    remarks,
    seconds,
    series,
    steps_by_attempt,
    trials,
    write,
)
from support.terminal import run

LOG = "lr 0.1\ns:250 tel:6.5\ns:250 trl:6.25\ns:251 trl:nan\ns:500 tel:5.5\n"
TEL, TRL = r"s:(?P<step>\d+) tel:(?P<tel>\S+)", r"s:(?P<step>\d+) trl:(?P<trl>\S+)"
BOTH = {"tel": [(250, 6.5), (500, 5.5)], "trl": [(250, 6.25), (251, "nan")]}


def read_with(*patterns, path="job.log", code=0):
    return do_import(path, *(f"--pattern={pattern}" for pattern in patterns), code=code)


@pytest.mark.parametrize(
    "patterns",
    [
        [TEL, TRL],
        [r"s:(?P<step>\d+) (?P<name>\w+):(?P<value>\S+)"],
        [r"s:(?P<step>\d+) (tel:(?P<tel>\S+)|trl:(?P<trl>\S+))"],
        [r"^s:(?P<iter>\d+)", r"(?P<name>t\w+):(?P<value>\S+)"],
        [TEL, r"(?P<name>\w+):(?P<value>\d+\.\d+|nan)", r"^s:(?P<step>\d+)"],
    ],
)
def test_ways_to_say_the_same(patterns):
    write("job.log", LOG)

    said = remarks(read_with(*patterns))

    assert series() == BOTH
    assert said.endswith("'lr 0.1' in line 1")


@pytest.mark.parametrize(
    ("text", "patterns", "expected"),
    [
        (
            "== 3 ==\n| reward | 1.5 |\n| fps | 9 |\n== 4 ==\n| reward | 2.5 |\n",
            [r"== (?P<step>\d+)", r"\| (?P<name>\w+) \| (?P<value>\S+)"],
            {"reward": [(3, 1.5), (4, 2.5)], "fps": [(3, 9)]},
        ),
        (
            "iter 1,000: \x1b[1mtime 75.5ms\x1b[0m\n",
            [r"iter (?P<step>[\d,]+): time (?P<time>[\d.]+)ms"],
            {"time": [(1000, 75.5)]},
        ),
        (
            "a=1.5 b=2.5 at 7\n",
            [r"(?P<name>\w)=(?P<value>\S+)", r"at (?P<step>\d+)"],
            {"a": [(7, 1.5)], "b": [(7, 2.5)]},
        ),
        ("0.5 tps: 12,345\n", [r"tps: (?P<tps>\S+)"], {"tps": [(0, 12345)]}),
        ("1>0.5 2>0.25\n", [r"(?P<step>\d)>(?P<l>\S+)"], {"l": [(1, 0.5), (2, 0.25)]}),
        ("0.5<1 0.25<2\n", [r"(?P<l>\S+)<(?P<step>\d)"], {"l": [(1, 0.5), (2, 0.25)]}),
        (
            "train 1 0.5\nval 1 0,75\n",
            [r"(?P<split>\w+) (?P<epoch>\d+) (?P<loss>\S+)"],
            {"loss": [(1, 0.5)], "val/loss": [(1, 0.75)]},
        ),
        ("step loss\n1 0.5\n2 0.25\n", [r"^(?P<step>2) (?P<x>\S+)"], {"x": [(2, 0.25)]}),
    ],
)
def test_groups_are_read_as_columns_are(text, patterns, expected):
    write("job.log", text)

    read_with(*patterns)

    assert series() == expected


def test_times_ranks_and_restarts_are_kept():
    lines = ["2023-11-14T22:13:21Z s:1 tel:1", "[rank1] s:1 tel:9", "s:2 tel:2", "s:1 tel:3"]
    write("job.log", "\n".join(lines))

    assert read_with(TEL)["notes"] == []
    assert steps_by_attempt("tel", "job") == {1: [1, 2], 2: [1]}
    assert series("job/rank=1") == {"tel": [(1, 9)]}
    assert seconds("tel")[0] == 1


def test_what_patterns_miss_is_said():
    write("job.log", LOG + "s:600 tel:oops mem 12\n")

    said = remarks(read_with(TEL, "x(?P<never>y)"))

    for part in ("'x(?P<never>y)' matches no line", "'oops' in line 6", "'mem 12'", "s:250 trl"):
        assert part in said


def test_a_pattern_that_matches_nothing_imports_nothing_and_shows_the_lines():
    write("logs/job.log", "loss=0.5\n")

    said = remarks(read_with(TEL, path="logs", code=1))
    assert "no line matches --pattern" in said and "'loss=0.5' in line 1" in said

    write("logs/h.csv", "step,loss\n0,1\n")
    assert "none gave a value" in remarks(read_with(TEL, path="logs"))
    assert series() == {"loss": [(0, 1)]}


@pytest.mark.parametrize(
    ("pattern", "fix"),
    [
        ("(?P<loss>", "is no regular expression"),
        (r"(?<loss>\d+)", "(?P<loss>...)"),
        (r"(?P<val/loss>\d+)", "(?P<name>val/loss)"),
        (r"loss (\d+)", "has no named group"),
        ("", "has no named group"),
        (r"(?P<step>\d+)", "a group for a value"),
        (r"(?P<name>\w+)", "needs a group 'value'"),
    ],
)
def test_a_bad_pattern_names_the_fix(pattern, fix):
    assert fix in run("import", write("job.log", LOG), "--pattern", pattern, code=2).err


def test_another_pattern_adds_its_names_to_each_attempt():
    write("job.log", LOG * 2)

    assert [new_values(read_with(*each)) for each in ([TEL], [TRL], [TRL, TEL], [TEL])] == [
        4,
        4,
        0,
        0,
    ]
    assert steps_by_attempt("trl") == {1: [250, 251], 2: [250, 251]}
    assert trials("attempts", "status") == [(2, "finished")]


def test_a_pattern_that_corrects_an_import_makes_a_clean_trial():
    write("job.log", LOG)
    do_import("job.log", "--metric", "tel")

    assert "a new trial ('job-2'; 'job' stays" in remarks(read_with(TEL))
    assert series("job-2") == {"tel": BOTH["tel"]}

    before = archive_bytes()
    read_with(TEL)
    do_import("job.log", "--metric", "tel")
    assert archive_bytes() == before

    write("job.log", "s:750 tel:4.5\n", "a")
    assert new_values(read_with(TEL)) == 1
    assert new_values(read_with(TEL, TRL)) == 2
    assert sorted(trials("trial", "attempts")) == [("job", 1), ("job-2", 1)]
