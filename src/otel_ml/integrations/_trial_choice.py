"""Which trial a loop belongs to, and how far its model has come there."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otel_ml.integrations._opening import TrialOptions
from otel_ml.integrations._progress import ByTrial, ModelProgress, progress_of


@dataclass
class TrialPlan:
    """What is known of a loop before its context is open."""

    trial: str | None  # For a trial that the user has not named.
    inherited: str | None  # The last loop's or the checkpoint's trial, if this one may go on there.
    is_fresh: bool  # Whether it trains a model from its start.
    known: ByTrial
    trains: bool
    restored: bool
    run_name: str | None
    options: TrialOptions | None


class TrialChoice:
    """`trial` and `progress` are of the last loop, or of the checkpoint that was loaded since."""

    def __init__(self) -> None:
        self.trial: str | None = None
        self.progress = ModelProgress()
        self._entered: set[tuple[str, str]] = set()

    def state(self) -> dict[str, Any]:
        """What a checkpoint needs to find its trial, and its place there."""
        progress = self.progress
        return {"trial": self.trial, "offset": progress.offset, "run_name": progress.run_name}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.trial = state.get("trial")
        self.progress = ModelProgress(offset=state.get("offset", 0), run_name=state.get("run_name"))

    def plan(
        self,
        model: object | None,
        options: Mapping[str, Any] | None,
        *,
        trains: bool,
        continues: bool,
        restored: bool,
        run_name: str | None,
    ) -> TrialPlan:
        """Takes the model's trial, or with `continues` the last loop's, or else `run_name`.

        A checkpoint's trial comes before the model's, and another `run_name` leaves both.
        """
        known, own_options = (
            progress_of(model),
            None if options is None else TrialOptions.of(options),
        )
        own = None
        for key, progress in known.items():
            is_ours = key in self._entered or (
                own_options is not None and own_options.go_on_from(progress.opened_with)
            )
            may_train = not (restored or progress.is_visitor)
            if is_ours and run_name in (None, progress.run_name) and (may_train or not trains):
                own = key[1]
        inherited = self.trial if continues and run_name in (None, self.progress.run_name) else None
        return TrialPlan(
            trial=(inherited or own if restored else own or inherited) or run_name,
            inherited=inherited,
            is_fresh=trains and not continues and all(p.highest_step < 0 for p in known.values()),
            known=known,
            trains=trains,
            restored=restored,
            run_name=run_name,
            options=own_options,
        )

    def enter(self, plan: TrialPlan, experiment: str, trial: str) -> None:
        key, is_inherited = (experiment, trial), trial == plan.inherited
        last = self.progress if is_inherited else ModelProgress()
        progress = plan.known.pop(key, None)
        if progress is None or (plan.trains and (plan.restored or progress.is_visitor)):
            progress = ModelProgress(
                offset=last.offset,
                marks=dict(last.marks),
                run_name=last.run_name,
                is_visitor=not plan.trains and (is_inherited or plan.restored),
            )
        elif plan.restored:
            progress.offset = last.offset
        progress.run_name = plan.run_name or progress.run_name
        if plan.trains or progress.opened_with is None:
            progress.opened_with = plan.options
        plan.known[key] = self.progress = progress
        self.trial = trial
        self._entered.add(key)
