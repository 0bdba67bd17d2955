"""What is kept of the bytes that a process prints. Time is played, never waited for."""

import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_ml._collect.console.lines import CUT_MARK
from support.console import PlayedConsole, lines_of

HF_TOKEN = "hf_" + "aB3dE6gH9j" * 4
LEFT_OUT = re.compile(r"\[otel_ml left out ([\d,]+) lines?: too much output\]")
KEY_BODY = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"

PRINTED = {
    b"one\n\n  two\t2 \r\nthree": ["one", "", "  two\t2 ", "three"],
    "größe 損失 🚀\n".encode(): ["größe 損失 🚀"],
    b"bad \xff\xfe bytes\x00\x07\n": ["bad \ufffd\ufffd bytes"],
    b"\x1b[1;31mred\x1b[0m \x1b[38:5:1mtoo\x1b(B\x1b[m\x1b[?25l\n": ["red too"],
    b"\x1b]0;title\x07\x1b]8;;file:///a\x1b\\link\x1b]8;;\x1b\\\n": ["link"],
    b"\x1b]never closed\nnext\n": ["]never closed", "next"],
    b"\r 10%\r 50%\r100%   \r\r\nnext\n": ["100%", "next"],
    b"1/3\b\b\b\r2/3\b\b\b\r3/3\n": ["3/3"],
    b"wait |\b/\b-\bok\n": ["wait ok"],
    b"\rbar 1\r     \rmessage\n\rbar 2\r\x1b[K": ["message"],
    b"a 0\nb 0\r\x1b[2K\x1b[1A\x1b[2Ka 1\nb 1\x1b[F\x1b[Ja 2\nb 2\n": ["a 0", "a 2", "b 2"],
    b"\x1b[999999999A\x1b[999999999Bstill here\n": ["still here"],
    f"use \x1b[1m{HF_TOKEN[:9]}\x1b[0m{HF_TOKEN[9:]}.\n".encode(): ["use [redacted]."],
}


@pytest.mark.parametrize("data", PRINTED)
def test_lines_are_the_same_wherever_the_bytes_are_cut(data):
    assert lines_of(*(bytes([byte]) for byte in data)) == PRINTED[data]
    for cut in range(len(data)):
        assert lines_of(data[:cut], data[cut:]) == PRINTED[data]


PIECES = [b"\n", b"\r", b"\b", b"\x1b", b"[", b"]", b"A", b"K", b"J", b"2", b"\xe2", b"\x07", b"x "]


@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES) | st.binary(max_size=3)).map(b"".join)))
def test_any_bytes_give_plain_lines_in_the_order_of_time(chunks):
    console = PlayedConsole()
    for chunk in chunks:
        console.feed(chunk)
        console.wait(0.7)
    console.close()

    assert not re.search(r"[\x00-\x08\n-\x1f\x7f-\x9f]", "".join(console.lines))
    assert console.times == sorted(console.times)


def test_a_whole_line_is_emitted_at_once_and_last_words_soon():
    console = PlayedConsole()
    console.feed(b"step 1\nwaiting for the lock... ")
    assert console.lines == ["step 1"]

    console.wait(1.4)
    assert console.lines == ["step 1", "waiting for the lock..."]
    assert console.times[0] == console.times[1]

    console.wait(100)
    console.feed(b"got it\nbye")
    console.wait(2)
    console.feed(b"\n")
    assert console.close()[2:] == ["waiting for the lock... got it", "bye"]


@pytest.mark.parametrize("step_s", [0.1, 5])
def test_a_long_bar_leaves_two_states_a_minute_and_its_last(step_s):
    console, steps = PlayedConsole(), int(300 / step_s)
    for step in range(steps + 1):
        console.feed(f"\rtrain |{'#' * (10 * step // steps):10}| {step}/{steps}".encode())
        console.wait(step_s)
    console.feed(b"\n")

    assert 9 <= len(console.lines) <= 12
    assert console.lines[-1] == f"train |##########| {steps}/{steps}"


def test_new_words_over_a_bar_do_not_wait_for_its_turn():
    console = PlayedConsole()
    console.feed(b"\rtrain 1/9")
    console.wait(2)
    console.feed(b"\rretrying shard 412")
    console.wait(1.4)

    assert console.lines == ["train 1/9", "retrying shard 412"]


@pytest.mark.parametrize(
    ("before", "secret", "after"),
    [
        ("using ", HF_TOKEN, " now"),
        ("using ", "Zq8vLm2xWp7rTn4k", " now"),
        ("postgres://me:", "Xk29vLq0pZ", "@db/runs"),
        ('{"api_key": "', "Xk29 vLq0pZ", '"}'),
        ("access token: ", "XkqqvLq0pZ", ""),
        ("sent ", "eyJhbGciOiJIUzI1.eyJzdWIiOiIxMjM0.SflKxwRJSMeKKF2Q", ""),
    ],
)
def test_no_part_of_a_secret_is_kept_when_the_process_pauses_inside_it(before, secret, after):
    for cut in range(len(secret)):
        console = PlayedConsole({"SERVICE_TOKEN": "Zq8vLm2xWp7rTn4k"})
        console.feed((before + secret[:cut]).encode())
        console.wait(2)
        console.feed(f"{secret[cut:]}{after}\n".encode())

        kept = "\n".join(console.close())
        assert not any(secret[i : i + 4] in kept for i in range(len(secret) - 3)), kept


def test_an_overlong_line_is_cut_but_not_through_a_secret():
    long, after = lines_of(b"x" * 16_370 + f" {HF_TOKEN}".encode(), b"y" * 99_999, b"\nafter\n")

    assert (long, after) == ("x" * 16_370 + " [redacted]" + CUT_MARK, "after")


def test_a_line_without_end_is_one_line():
    console = PlayedConsole()
    for _ in range(4):
        console.feed(b"x" * (30 << 20))
        console.wait(1)
    console.feed(b"xx\nafter\n")

    assert console.close() == ["x" * 16_384 + CUT_MARK, "after"]


def numbered(start, stop, width=80):
    return "".join(f"{n} ".ljust(width, "-") + "\n" for n in range(start, stop)).encode()


def accounted_for(lines):
    """How many numbered lines were printed. Fails unless each is either there or counted."""
    expected = 0
    for line in lines:
        if gap := LEFT_OUT.fullmatch(line):
            expected += int(gap[1].replace(",", ""))
        else:
            assert line == f"{expected} ".ljust(len(line), "-") and len(line) >= 80
            expected += 1
    return expected


def test_an_ordinary_job_loses_nothing():
    console = PlayedConsole()
    console.feed(numbered(0, 10_000, width=150))
    for second in range(1_200):
        console.feed(numbered(10_000 + 5 * second, 10_005 + 5 * second, width=2_000))
        console.wait(1)

    assert accounted_for(console.lines) == len(console.lines) == 16_000


@pytest.mark.parametrize("then", ["pause", "close", "trickle", "bar"])
def test_a_flood_keeps_its_first_and_last_lines_and_counts_the_rest(then):
    console, data, total = PlayedConsole(), numbered(0, 200_000), 200_000
    for start in range(0, len(data), 65_521):
        console.feed(data[start : start + 65_521])
    for _ in range(5):
        if then == "trickle":
            console.feed(numbered(total, total := total + 1))
        elif then == "bar":
            console.feed(b"\router\n\rinner\x1b[A" * 20)
        console.close() if then == "close" else console.wait(0.2)

    lines = [line for line in console.lines if line not in ("outer", "inner")]
    (gap,) = [i for i, line in enumerate(lines) if LEFT_OUT.fullmatch(line)]
    assert accounted_for(lines) == total
    assert 20_000 < gap < 25_000
    assert 500 < len(lines) - gap < 1_000


@pytest.mark.parametrize("pause_s", [0.2, 1.2])
def test_a_flood_that_goes_on_is_sampled_within_the_budget(pause_s):
    console, bursts = PlayedConsole(), int(60 / pause_s)
    console.feed(numbered(0, 30_000))
    at_first = len(console.lines)
    for burst in range(bursts):
        console.feed(numbered(30_000 + 1_000 * burst, 31_000 + 1_000 * burst))
        console.wait(pause_s)

    assert console.now_ns - console.times[-1] < 11e9
    assert len(console.lines) - at_first < 8_000
    assert accounted_for(console.close()) == 30_000 + 1_000 * bursts


def test_a_bar_that_is_redrawn_without_rest_is_no_loss():
    console = PlayedConsole()
    for step in range(1_000):
        console.feed(f"\rstep {step} of many".encode() * 4_000)
    console.feed(b"\ndone\n")

    assert console.close() == ["step 999 of many", "done"]


def test_the_last_lines_of_a_flood_do_not_begin_with_a_private_key():
    key = f"-----BEGIN PRIVATE KEY-----\n{(KEY_BODY + chr(10)) * 2_000}-----END PRIVATE KEY-----\n"
    lines = lines_of(numbered(0, 30_000), key.encode())

    assert lines[-2:] == ["[redacted]", "-----END PRIVATE KEY-----"]
    assert KEY_BODY not in lines


def test_it_loads_nothing_heavy():
    code = "import sys, otel_ml._collect.console.lines; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"numpy", "pyarrow", "opentelemetry"}.intersection(loaded)
