"""What is kept of real progress bars, on a pipe and on a terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pytest

from support.console import lines_of


@pytest.mark.parametrize("open_both_ends", [os.pipe, pty.openpty])
def test_bars_leave_their_last_state_and_the_lines_between(open_both_ends):
    ours, theirs = open_both_ends()
    if os.isatty(theirs):
        subprocess.run(["stty", "rows", "40", "cols", "100"], stdin=theirs, check=True)
    command = [sys.executable, "-u", "-m", "support.jobs.progress_bars"]
    environment = {**os.environ, "TERM": "xterm-256color"}
    printed = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal says that its other end is closed.
            while chunk := os.read(ours, 1 << 16):
                printed += chunk
    os.close(ours)
    assert child.returncode == 0, printed

    lines = lines_of(printed)

    assert lines == lines_of(*(printed[at : at + 7] for at in range(0, len(printed), 7)))
    plain = [re.sub(r"\|.*|━+|\d+s .*|\d:\d.*", " ", x).split() for x in lines]
    assert [" ".join(words) for words in plain] == [
        *("saved 20", "saved 40", "train: 100%", "end of plain_tqdm"),
        *("epochs: 0%", "epoch 0 done", "epoch 1 done", "epoch 2 done", "epochs: 100%"),
        *("end of nested_tqdm", "Epoch 0", "60/60", "Epoch 1", "60/60", "end of keras_bar"),
        *("saved 20", "saved 40", "read 100%", "train 100%", "write 100%", "end of rich_display"),
    ]
