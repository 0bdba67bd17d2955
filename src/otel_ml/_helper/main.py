"""The helper's main loop. It serves each process on a thread, for as long as any is left."""

import sys
import threading
from pathlib import Path

from otel_ml._helper import pump, starting
from otel_ml._helper.accepting import connections
from otel_ml._helper.messages import HelperFolder
from otel_ml._helper.served import ServedProcess, all_served, compactions


def serve(path: str, listening: int, owner_pid: int) -> None:
    sys.setswitchinterval(0.0005)  # The job's output must not wait for our other threads.
    folder = HelperFolder(Path(path))
    starting.known.append(folder)  # It has the list of the helpers that ship.

    def is_busy() -> bool:
        return bool(all_served) or pump.is_busy() or compactions.is_busy

    for connection in connections(folder, listening, owner_pid, is_busy):
        threading.Thread(target=ServedProcess(connection, folder).run, daemon=True).start()
