"""What a Python process is likely to be, judged as it starts."""

import os
import sys

from otel_ml._run.invocation import Invocation, task_of_this_process

# The pid and the place of the nearest ancestor that records.
ANCESTOR_VARIABLE = "OTEL_ML_RUN_ANCESTOR"

# Programs that only start others. One that is missing here is found out once a rank trains.
_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "fabric", "lightning"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
    *("accelerate.commands.accelerate_cli", "deepspeed", "deepspeed.launcher.launch"),
    *("deepspeed.launcher.runner", "horovodrun", "composer", "colossalai", "ray", "wandb"),
    *("pip", "pip3", "conda", "poetry", "pdm", "hatch", "pipenv", "otel-ml", "otel_ml"),
}


def is_launcher() -> bool:
    if sys.argv[0] == "-m":  # Python has yet to put the module's path there.
        return sys.orig_argv[-len(sys.argv)].removeprefix("-m") in _LAUNCHERS
    return os.path.basename(sys.argv[0]) in _LAUNCHERS


def is_candidate(invocation: Invocation) -> bool:
    """Whether it records from its start. Any other process does once it is seen to train.

    These are the outermost scripts, and those to which a launcher has given a place of their own.
    """
    pid, _, place = os.environ.get(ANCESTOR_VARIABLE, "").partition(" ")
    if sys.argv[0] == "-c":  # Mostly a worker of `multiprocessing`, or a shell script's one-liner.
        is_placed = not pid and task_of_this_process() != invocation.task
        return is_placed or os.getppid() == invocation.pid
    return pid in ("", str(os.getpid())) or place != _place()


def mark_descendants() -> None:
    os.environ[ANCESTOR_VARIABLE] = f"{os.getpid()} {_place()}"


def _place() -> str:
    ranks = (os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "TORCHELASTIC_RUN_ID"))
    return "/".join([task_of_this_process(), *ranks])
