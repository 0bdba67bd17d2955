"""The `trainer_state.json` that Hugging Face's Trainer writes with each checkpoint."""

import os
import re
from typing import Any

from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, TrialPlace
from otel_ml._convert.importing.points import ParsedFile

_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-\d+")
_PARAMS = ("max_steps", "num_train_epochs", "train_batch_size")


class TrainerFormat(LogFormat):
    name = "Trainer"
    repeats_history = True
    may_end_mid_row = False

    def claims(self, file_name: str) -> bool:
        return file_name.lower() == _STATE

    def reader_for(self, log: OpenLog) -> None:
        """It is read as JSON, with `history_in`, so that a renamed copy is understood too."""

    def place(self, path: str, *, folder_is_trial: bool) -> TrialPlace:
        output = os.path.dirname(path)
        if _CHECKPOINT.fullmatch(os.path.basename(output)):
            output = os.path.dirname(output)
        return TrialPlace(os.path.join(output, _STATE), named_after=output, takes_sidecars=False)


def history_in(state: dict[str, Any], parsed: ParsedFile) -> list[Any] | None:
    """The rows of `state` if it is a Trainer's, whose parameters then go to `parsed`."""
    if not isinstance(history := state.get("log_history"), list):
        return None
    parsed.kind = TrainerFormat.name
    params = {name: state[name] for name in _PARAMS if state.get(name) is not None}
    tuned = state.get("trial_params")
    parsed.part().params = params | (tuned if isinstance(tuned, dict) else {})
    return history
