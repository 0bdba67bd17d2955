"""One Python process's part in the trial of `otel-ml run`.

It goes through up to three stages: a candidate, a rank that trains, and one whose script has
called `init`. If a later stage brings other names or another rank, the run moves: a new one
starts, the helper carries its console over, and readers pass over the old one.
"""

import atexit
import sys
import threading
from collections.abc import Mapping
from typing import Any

from otel_ml._api.context import MetricsContext
from otel_ml._api.opening import OpenTrial
from otel_ml._api.request import TrialRequest, resolve
from otel_ml._base import settings
from otel_ml._base.errors import ConfigError
from otel_ml._base.health import log
from otel_ml._helper import workers
from otel_ml._helper.collector import attendance
from otel_ml._hooks.target import RankPlace
from otel_ml._model.run_info import Role
from otel_ml._ray import worker as ray_worker
from otel_ml._run import naming, programs, requests
from otel_ml._run.invocation import CANDIDATE, TRAINING, Invocation, TrialNames
from otel_ml._run.standby import Standby


class AutomaticRank:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation, self._namer = invocation, naming.TrialNamer(invocation)
        self._trial: OpenTrial | None = None
        self._names: TrialNames | None = None  # Of that trial.
        self._place: RankPlace | None = None
        self._standby: Standby | None = None
        self._trains = self._has_stepped = self._is_taken = self._is_ended_by_exit = False
        self._lock = threading.RLock()

    def stand_by(self, names: TrialNames | None = None) -> None:
        self._place = requests.place_at_start()
        self._invocation.post(CANDIDATE)
        trial = self._settle(names or self._namer.default(), "candidate")
        trial.run.thread_id = threading.main_thread().ident or 0
        is_placed = trial.run.info.launch is not None
        self._standby = Standby(
            trial,
            trial.session.options.sample_interval_s,
            is_alone=lambda: is_placed or self._invocation.posted(TRAINING) is None,
            each_look=self._look_around,
        )

    def note_training(self, place: RankPlace | None) -> None:
        """Hooks call it in the middle of the job, so it never raises."""
        if self._has_stepped and place in (None, self._place):
            return
        with self._lock:
            self._has_stepped |= place is None
            # Ray's callbacks record its workers, whose trials are the sweep's.
            if workers.is_worker() or ray_worker.is_worker():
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
            if arguments["send_to"] is None:
                request = request.with_options(send_to=())
            chosen = naming.names_in(arguments, request)
            if self._is_taken or workers.is_worker():
                return self._open_another(request, chosen)
            return self._hand_over(request, chosen)

    def at_exit(self) -> None:
        if (trial := self._trial) is not None:
            is_unsure = self._is_ended_by_exit and trial.session.has_finished
            timeout_s = trial.session.options.close_timeout_s
            attendance().note_exit(trial.run.subject if is_unsure else None, timeout_s)

    def _look_around(self) -> None:
        with self._lock:
            if self._trains:
                return
            # JAX has no optimizer to hook.
            if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
                self._join(None)
            elif names := self._names_of_others():
                self.stand_by(names)

    def _names_of_others(self) -> TrialNames | None:
        """Often only one rank calls `init`, and the process that started it never does."""
        if (trial := self._trial) and trial.session.writer.reported:
            return None
        launch_key = self._request(self._own_names, None).info.launch
        if launch_key is None and self._trains:
            return None
        names = naming.announced_names(self._invocation, launch_key)
        return None if names == self._own_names else names

    def _join(self, place: RankPlace | None) -> None:
        self._place, self._trains = place or self._place, True
        request = self._request(self._own_names, None)
        if not (self._is_taken and self._trial):
            names = self._names_of_others() or self._own_names
            is_alone = request.info.world_size == 1
            self._settle(self._namer.for_lone_process(names) if is_alone else names, None)
            return
        # The script has its trial, but may not have known of the other ranks when it got it.
        run, info = self._trial.run, request.info
        is_news = run.info.world_size == 1 != info.world_size and run.subject.rank == request.rank
        if is_news and not run.ended:
            run.update(world_size=info.world_size, launch=info.launch)

    def _hand_over(self, request: TrialRequest, chosen: dict[str, str]) -> MetricsContext:
        had_peers = self._request(self._own_names, None).info.world_size != 1
        names = self._namer.for_first_init(self._own_names, chosen, request, had_peers=had_peers)
        self._place, self._trains = RankPlace(request.rank, request.info.world_size or 1), True
        trial = self._settle(names, None)
        request = requests.named(request, self._invocation, names)
        trial.change(request.with_options(stored_as=self._namer.stored_as))
        self._is_taken = True
        if chosen.keys() - self._invocation.given:
            self._namer.announce(names, request.info.launch)
        return trial.context

    def _open_another(self, request: TrialRequest, chosen: dict[str, str]) -> MetricsContext:
        invocation = self._invocation
        names = self._namer.for_later_init(self._own_names, chosen)
        shared = invocation.send_to or settings.send_to(None)
        if request.rank != 0 or self.context():
            shared = requests.without_ports(shared)
        request = requests.named(request, invocation, names).with_options(
            send_to=[*shared, *request.options.send_to], stored_as=self._namer.stored_as
        )
        return OpenTrial(request).context

    @property
    def _own_names(self) -> TrialNames:
        return self._names or self._namer.default()

    def _request(self, names: TrialNames, role: Role | None) -> TrialRequest:
        return requests.automatic(self._invocation, names, self._place, role)

    def _settle(self, names: TrialNames, role: Role | None) -> OpenTrial:
        """Have a run open under these names, at this process's place."""
        if self._standby:
            self._standby.stop()
        programs.mark_descendants()
        trial, waiting = self._trial, self._request(names, "candidate")
        if trial and (names, waiting.rank) != (self._names, trial.run.subject.rank):
            if not trial.session.writer.reported:  # One that has reported stays what it is.
                trial.run.update(role="moved")
            trial.context.close()
            trial = None
        if trial is None:
            attendance().until_exit = True
            trial = self._trial = OpenTrial(waiting)
            self._names = names
            atexit.register(self._before_close, trial)
            if names == self._namer.default():
                self._namer.announce(names, waiting.info.launch)
        if role is None:
            self._invocation.post(TRAINING)
            request = self._request(names, None)
            try:
                trial.change(request)
            except ConfigError as error:
                log.warning("otel_ml: %s The job goes on without it.", error)
                trial.change(request.with_options(send_to=(), alarms=None))
        return trial

    def _before_close(self, trial: OpenTrial) -> None:
        if trial is self._trial and not trial.run.ended:
            self._is_ended_by_exit = True
            if not self._trains and self._names_of_others():  # It is too late to follow them.
                trial.run.update(role="moved")
