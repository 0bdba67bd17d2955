"""One Python process's part in the trial of `otel-ml run`.

It goes through up to three stages: a candidate, a rank that trains, and one whose script has
called `init`. If a later stage brings other names or another rank, the run moves: a new one
starts, the helper carries its console over, and readers pass over the old one.
"""

import atexit
import contextlib
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

from otel_ml._api import init
from otel_ml._api.context import MetricsContext
from otel_ml._api.opening import OpenTrial
from otel_ml._api.request import TrialRequest, resolve
from otel_ml._base import capture, settings
from otel_ml._base.errors import ConfigError
from otel_ml._base.files import exclusive_lock
from otel_ml._base.health import log
from otel_ml._helper import starting, workers
from otel_ml._helper.collector import attendance
from otel_ml._hooks import target
from otel_ml._hooks.imports import when_imported
from otel_ml._hooks.install import install
from otel_ml._hooks.target import Place
from otel_ml._model.run_info import Role
from otel_ml._ray import worker as ray_worker
from otel_ml._run import invocation as posts
from otel_ml._run import programs, requests
from otel_ml._run.invocation import Invocation, TrialNames
from otel_ml._run.standby import Standby


class AutomaticRank:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._trial: OpenTrial | None = None
        self._names: TrialNames | None = None
        self._place: Place | None = None
        self._standby: Standby | None = None
        self._trains = self._is_taken = self._is_ended_by_exit = False
        self._renamed: dict[tuple[str, str], str] = {}  # The script's names, and those given.
        self._unnamed_trials = itertools.count(2)
        self._claims, self._lock = contextlib.ExitStack(), threading.RLock()

    def stand_by(self) -> None:
        self._place = requests.place_at_start()
        self._invocation.post(posts.CANDIDATE)
        self._settle(requests.default_names(self._invocation), "candidate")
        assert self._trial
        is_placed = self._trial.run.info.launch is not None
        self._standby = Standby(
            self._trial,
            self._trial.session.options.sample_interval_s,
            is_alone=lambda: is_placed or self._invocation.posted(posts.TRAINING) is None,
            on_training=lambda: self.note_training(None),
        )

    def note_training(self, place: Place | None) -> None:
        """Hooks call it in the middle of the job, so it never raises."""
        if self._trains and place in (None, self._place):
            return
        with self._lock:
            is_new = not self._trains
            self._trains = True
            # Under Ray's callbacks the driver records the trial.
            if workers.is_worker() or ray_worker.is_worker() or not (is_new or place):
                return
            try:
                self._join(place)
            except Exception as error:
                log.warning("otel_ml: this process is not recorded (%s). The job goes on.", error)

    def context(self) -> MetricsContext | None:
        """For a callback that the script has not asked for."""
        trial = self._trial
        return trial.context if trial and not trial.run.ended else None

    def open(self, arguments: Mapping[str, Any]) -> MetricsContext:
        """In place of `init`. Its first call is given the run's own trial."""
        with self._lock:
            if arguments["rank"] is None and arguments["world_size"] is None:
                arguments = {**arguments, **requests.place_arguments(self._place)}
            request = resolve(arguments)
            chosen = requests.names_in(arguments, request)
            own = [] if arguments["send_to"] is None else request.options.send_to
            if self._is_taken or workers.is_worker():
                return self._open_another(request.with_options(send_to=own), chosen)
            return self._take(request.with_options(send_to=own), chosen)

    def at_exit(self) -> None:
        if (trial := self._trial) is not None:
            is_unsure = self._is_ended_by_exit and trial.session.has_finished
            timeout_s = trial.session.options.close_timeout_s
            attendance().note_exit(trial.run.subject if is_unsure else None, timeout_s)

    def _join(self, place: Place | None) -> None:
        trial = self._trial
        if self._is_taken and trial:
            # The script has said which rank it is, but may not have known of the others yet.
            if place and place.rank == trial.run.subject.rank and not trial.run.ended:
                info = requests.automatic(self._invocation, self._own_names, place, None).info
                if trial.run.info.world_size == 1:
                    trial.run.update(world_size=info.world_size, launch=info.launch)
            self._place = place or self._place
            return
        self._place = place or self._place
        names = self._own_names
        if self._is_alone() and not self._claim(names.trial):
            others = (f"{names.trial}-{number}" for number in itertools.count(2))
            names = names._replace(trial=next(filter(self._claim, others)))
        self._settle(names, None)

    def _take(self, request: TrialRequest, chosen: dict[str, str]) -> MetricsContext:
        invocation, world_size = self._invocation, request.info.world_size or 1
        # One of a launcher's processes that trains a model of its own.
        goes_alone = world_size == 1 and not self._is_alone()
        self._place, self._trains = Place(request.rank, world_size), True
        names = self._own_names._replace(
            **{k: v for k, v in chosen.items() if k not in invocation.given}
        )
        if world_size == 1 and (goes_alone or not self._claim(names.trial)):
            others = (f"{names.trial}-{number}" for number in itertools.count(2))
            is_own = chosen.get("trial") not in (None, invocation.names.trial)
            names = names._replace(
                trial=chosen["trial"] if is_own else next(filter(self._claim, others))
            )
        self._note_renaming(chosen, names, request)
        self._settle(names, None)
        assert self._trial
        request = requests.named(request, invocation, names)
        self._trial.change(request.with_options(stored_as=self._stored_as))
        self._is_taken = True
        if chosen.keys() - invocation.given:
            invocation.post(posts.NAMES, json.dumps(names))
        return self._trial.context

    def _open_another(self, request: TrialRequest, chosen: dict[str, str]) -> MetricsContext:
        invocation, names = self._invocation, self._own_names
        if "trial" not in chosen:
            chosen["trial"] = f"{names.trial}-{next(self._unnamed_trials)}"
        names = names._replace(**{k: self._renamed.get((k, v), v) for k, v in chosen.items()})
        request = requests.named(request, invocation, names)
        shared = requests.for_rank(invocation.send_to or settings.send_to(None), request.rank)
        if self.context():  # It has the port.
            shared = requests.for_rank(shared, rank=1)
        targets = [*shared, *request.options.send_to]
        return OpenTrial(request.with_options(send_to=targets, stored_as=self._stored_as)).context

    def _note_renaming(
        self, chosen: dict[str, str], names: TrialNames, request: TrialRequest
    ) -> None:
        given = names._asdict()
        self._renamed = {(k, own): given[k] for k, own in chosen.items() if own != given[k]}
        if self._renamed and request.rank == 0:
            changes = (f"{k} {name!r}, not {own!r}" for (k, own), name in self._renamed.items())
            log.warning("otel_ml: as `otel-ml run` was told, this is %s.", "; ".join(changes))
        if "trial" not in chosen and request.job.job:
            self._renamed["trial", request.job.job] = names.trial

    @property
    def _stored_as(self) -> dict[tuple[str, str], str]:
        return {(kind, name): own for (kind, own), name in self._renamed.items()}

    @property
    def _own_names(self) -> TrialNames:
        return self._names or requests.default_names(self._invocation)

    def _is_alone(self) -> bool:
        return resolve(requests.place_arguments(self._place)).info.world_size == 1

    def _claim(self, trial: str) -> bool:
        """Processes that each train alone, at the same time, cannot be one trial."""
        if self._trial and self._trial.run.subject.trial == trial and not self._trial.run.info.role:
            return True
        try:
            if folder := self._invocation.helper:
                path = folder.path / f"trial-{hashlib.sha256(os.fsencode(trial)).hexdigest()}"
                self._claims.enter_context(exclusive_lock(path, wait=False))
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _settle(self, names: TrialNames, role: Role | None) -> None:
        """Have a run open under these names, at this process's place."""
        invocation = self._invocation
        if self._standby:
            self._standby.stop()
        programs.mark_descendants()
        if role is None:
            invocation.post(posts.TRAINING)
        waiting = requests.automatic(invocation, names, self._place, "candidate")
        trial = self._trial
        if trial and (names, waiting.rank) != (self._names, trial.run.subject.rank):
            self._leave(trial)
            trial = None
        attendance().until_exit = True
        if trial is None:
            trial = OpenTrial(waiting)
            self._trial, self._names = trial, names
            atexit.register(self._before_close, trial)
            if names != invocation.names and names == requests.default_names(invocation):
                invocation.post(posts.NAMES, json.dumps(names))
        if role is None:
            request = requests.automatic(invocation, names, self._place, None)
            try:
                trial.change(request)
            except ConfigError as error:
                log.warning("otel_ml: %s The job goes on without it.", error)
                trial.change(request.with_options(send_to=(), alarms=None))

    def _leave(self, trial: OpenTrial) -> None:
        """A run that has reported stays what it is."""
        if not trial.session.writer.reported:
            trial.run.update(role="moved")
        trial.context.close()

    def _before_close(self, trial: OpenTrial) -> None:
        self._is_ended_by_exit |= trial is self._trial and not trial.run.ended


_rank: AutomaticRank


def prepare(invocation: Invocation, *, is_candidate: bool) -> None:
    """Install the hooks, which open a run when they see training. A candidate opens one now."""

    def begin() -> None:
        global _rank
        _rank = AutomaticRank(invocation)

    begin()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=begin)
    atexit.register(lambda: _rank.at_exit())  # The first that is registered runs last.
    init.under_run.append(lambda arguments: _rank.open(arguments))
    target.on_training.append(lambda place: _rank.note_training(place))
    if invocation.helper:
        starting.known.append(invocation.helper)
    wanted = capture.choose(None, capture.EVERYTHING)
    install(wanted)
    if "stacks" in wanted and (folder := invocation.helper):
        when_imported(
            "torch.utils.data._utils.worker",
            "the stacks of DataLoader workers",
            lambda module: workers.link_when_spawned(module, folder),
        )
    if is_candidate:
        _rank.stand_by()
