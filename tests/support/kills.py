"""For a child process that is to be SIGKILLed at a chosen moment."""

import itertools
import json
import os
import signal
import sys
import traceback

OPERATIONS = {"open", "os.link", "os.listdir", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}


def say(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def die_at(moment, phases):
    """Die at that file or network operation, of those inside a function that `phases` names.

    The innermost of them on the stack says what the kill interrupted, or with None not to count.
    """
    counter = itertools.count()

    def hook(event, _):
        if event in OPERATIONS or event == "http.client.send":
            frames = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
            phase = next((phases[name] for name in frames if name in phases), None)
            if phase and next(counter) == moment:
                say(killed_in=phase)
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
