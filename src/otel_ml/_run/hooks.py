"""Connects a process's `AutomaticRank` to `init` and to the hooks that see it train."""

import atexit
import os

from otel_ml._api import init
from otel_ml._base import capture
from otel_ml._helper import starting, workers
from otel_ml._hooks import target, training_signs
from otel_ml._hooks.imports import when_imported
from otel_ml._hooks.install import install
from otel_ml._run.invocation import VARIABLE, Invocation
from otel_ml._run.rank import AutomaticRank
from otel_ml.integrations import _unasked


def hook_process(invocation: Invocation, *, is_candidate: bool) -> None:
    rank = AutomaticRank(invocation)

    def after_fork() -> None:
        nonlocal rank
        rank = AutomaticRank(
            Invocation.from_environment() if VARIABLE in os.environ else invocation
        )

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    atexit.register(lambda: rank.at_exit())  # The first that is registered runs last.
    init.under_run.append(lambda arguments: rank.open(arguments))
    target.on_training.append(lambda place: rank.note_training(place))
    wanted = capture.choose(None, capture.EVERYTHING)
    install(wanted)
    training_signs.install()
    if "phases" in wanted:
        _unasked.install(lambda: rank.context())
    if folder := invocation.helper:
        starting.known.append(folder)
        if "stacks" in wanted:
            when_imported(
                "torch.utils.data._utils.worker",
                "the stacks of DataLoader workers",
                lambda module: workers.link_when_spawned(module, folder),
            )
    if is_candidate:
        rank.stand_by()
