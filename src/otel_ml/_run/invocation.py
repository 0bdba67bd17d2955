"""One use of `otel-ml run`, as its processes learn of it from their environment."""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from otel_ml._helper.messages import HelperFolder

VARIABLE = "OTEL_ML_RUN"
FAILURES_VARIABLE = "OTEL_ML_RUN_FAILURES"
SITE = Path(__file__).with_name("site")

# Files in the helper's folder, by which the processes on one machine know of each other.
FAILURES = "failures"  # Why a Python could not import us.
CANDIDATE = "candidate"  # Some Python process records.
TRAINING = "training"  # Some process trains.
NAMES = "names"  # The names that a script has chosen.


class TrialNames(NamedTuple):
    directory: str
    experiment: str
    trial: str


class Invocation(NamedTuple):
    id: str
    pid: int
    names: TrialNames
    given: list[str]  # Those of the names that the user chose. They outrank a script's own.
    send_to: list[str]
    task: str  # See `task_of_this_process`.
    helper_path: str | None

    @classmethod
    def from_environment(cls) -> "Invocation":
        fields = json.loads(os.environ[VARIABLE])
        return cls(**{**fields, "names": TrialNames(*fields["names"])})

    def export_names(self) -> None:
        """For the processes that this one starts."""
        os.environ[VARIABLE] = json.dumps(self._asdict())

    def export(self) -> None:
        self.export_names()
        if folder := self.helper:
            os.environ[FAILURES_VARIABLE] = str(folder.path / FAILURES)
        earlier = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SITE), earlier]))

    @property
    def helper(self) -> HelperFolder | None:
        """On another machine there is no such folder, and each process starts a helper."""
        return HelperFolder(Path(self.helper_path)) if self.helper_path else None

    def post(self, name: str, text: str = "") -> None:
        with contextlib.suppress(OSError):
            if folder := self.helper:
                (folder.path / name).write_text(text)

    def posted(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            if folder := self.helper:
                return (folder.path / name).read_text(errors="replace")
        return None


def task_of_this_process() -> str:
    """It changes where srun or mpirun lies between two processes."""
    names = ("SLURM_STEP_ID", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return "/".join(os.environ.get(name, "") for name in names)
