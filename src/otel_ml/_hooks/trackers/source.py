"""One run of another tracker."""

from typing import Any


class TrackerRun:
    """A run of W&B or MLflow, or a folder of TensorBoard's."""

    def __init__(self, tracker: str, label: str, *, rounds: bool = False) -> None:
        self.tracker = tracker
        self.label = label  # Goes before a name that another run of the tracker has taken.
        self.longer_label: str | None = None  # For when an earlier run has the same label.
        self.rounds = rounds  # Whether the tracker keeps its values as float32.
        self.names: dict[str, Any] = {}  # What the tracker calls it, as parameters.
        self.config: dict[str, Any] = {}
        self.tags: list[str] = []
        self.notes: str | None = None
        self.has_values = False
