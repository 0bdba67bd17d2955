"""An event that another process learns of."""

import threading
from collections.abc import Callable


class RelayedEvent(threading.Event):
    """Calls `tell` the first time that it is set."""

    def __init__(self, tell: Callable[[], object]) -> None:
        super().__init__()
        self._tell = tell

    def set(self) -> None:
        was_set = self.is_set()
        super().set()
        if not was_set:
            self._tell()
