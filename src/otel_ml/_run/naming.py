"""Under which names a process records: those given to `run`, its script's, or its peers'."""

import contextlib
import hashlib
import itertools
import json
import multiprocessing
import os
import sys
from collections.abc import Mapping
from typing import Any

from otel_ml._api.request import TrialRequest
from otel_ml._base import settings
from otel_ml._base.files import exclusive_lock
from otel_ml._base.health import log
from otel_ml._collect import launch
from otel_ml._run.invocation import NAMES, Invocation, TrialNames, task_of_this_process


def names_in(arguments: Mapping[str, Any], request: TrialRequest) -> dict[str, str]:
    """Those that were chosen, as an argument or in the environment."""
    options = request.options
    names = TrialNames(str(options.directory), options.experiment, request.trial or "")
    return {k: v for k, v in names._asdict().items() if settings.setting(k, arguments.get(k))}


def announced_names(invocation: Invocation, launch_key: str | None = None) -> TrialNames | None:
    """What another process on this machine has moved to. With `launch_key`, only a peer."""
    with contextlib.suppress(ValueError):
        names, of_launch = json.loads(invocation.posted(NAMES) or "")
        if launch_key in (None, of_launch):
            return TrialNames(*names)
    return None


class TrialNamer:
    """For one process."""

    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._renamed: dict[tuple[str, str], str] = {}  # By kind and the script's own name.
        self._unnamed_trials = itertools.count(2)
        self._stem: str | None = None  # Of a name that has been given a number.
        self._claimed: set[str] = set()
        self._locks = contextlib.ExitStack()

    @property
    def stored_as(self) -> dict[tuple[str, str], str]:
        return {(kind, name): own for (kind, own), name in self._renamed.items()}

    def default(self) -> TrialNames:
        """Where each node has an `otel-ml run` of its own, only torchrun has a common name."""
        invocation, job = self._invocation, launch.detect()
        spans_nodes = "LOCAL_WORLD_SIZE" in os.environ and job.local_world_size != job.world_size
        is_one_of_several = spans_nodes and task_of_this_process() == invocation.task
        if job.job and is_one_of_several and "trial" not in invocation.given:
            return invocation.names._replace(trial=job.job)
        return invocation.names

    def announce(self, names: TrialNames, launch_key: str | None) -> None:
        if names != self._invocation.names:
            self._invocation.post(NAMES, json.dumps([names, launch_key]))

    def for_lone_process(self, names: TrialNames) -> TrialNames:
        """Processes that each train alone, at one time or on other work, cannot be one trial."""
        self._stem = self._stem or names.trial
        numbered = (f"{names.trial}-{number}" for number in itertools.count(2))
        return names._replace(
            trial=next(filter(self._claim, itertools.chain([names.trial], numbered)))
        )

    def for_first_init(
        self, names: TrialNames, chosen: dict[str, str], request: TrialRequest, *, had_peers: bool
    ) -> TrialNames:
        """The script's names count where `run` was given none."""
        given = self._invocation.given
        names = names._replace(**{kind: own for kind, own in chosen.items() if kind not in given})
        if request.info.world_size == 1:
            if chosen.get("trial") in (None, self._invocation.names.trial):
                names = self.for_lone_process(names)
            elif had_peers or ("trial" in given and not self._claim(names.trial)):
                names = names._replace(trial=chosen["trial"])
        used = names._asdict()
        self._renamed = {
            (kind, own): used[kind] for kind, own in chosen.items() if own != used[kind]
        }
        changes = [
            f"{kind} {name!r}, not {own!r}"
            for (kind, own), name in self._renamed.items()
            if own != getattr(self._invocation.names, kind)
        ]
        if changes and request.rank == 0:
            log.warning("otel_ml: as `otel-ml run` was told, this is %s.", "; ".join(changes))
        if "trial" not in chosen and request.job.job:
            self._renamed["trial", request.job.job] = names.trial
        return names

    def for_later_init(
        self, names: TrialNames, chosen: dict[str, str], request: TrialRequest
    ) -> TrialNames:
        if "trial" not in chosen:
            numbered = (f"{self._stem or names.trial}-{number}" for number in self._unnamed_trials)
            # Ranks make the same calls in the same order, so they agree on the count.
            is_alone = request.info.world_size == 1
            free = (
                one
                for one in numbered
                if not is_alone or (one not in self._claimed and self._claim(one))
            )
            chosen = {**chosen, "trial": next(free)}
        return names._replace(**{k: self._renamed.get((k, own), own) for k, own in chosen.items()})

    def _claim(self, trial: str) -> bool:
        """Once this process has ended, another may have the name if it is a retry of this one."""
        if (folder := self._invocation.helper) is None or trial in self._claimed:
            return True
        path = folder.path / f"trial-{hashlib.sha256(ascii(trial).encode()).hexdigest()}"
        try:
            with contextlib.ExitStack() as lock:
                lock.enter_context(exclusive_lock(path, wait=False))
                if path.read_text() not in ("", work := self._work()):
                    return False
                path.write_text(work)
                self._locks.push(lock.pop_all())
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        self._claimed.add(trial)
        return True

    def _work(self) -> str:
        """The same for a retry. All that the user has put under one name counts as that."""
        if multiprocessing.parent_process():
            return f"process {os.getpid()}"
        return "named" if "trial" in self._invocation.given else ascii(sys.orig_argv)
