"""The main loop of a helper that ships. It serves each destination of each job on a line."""

import json
import threading
from pathlib import Path

from otel_ml._base import process
from otel_ml._base.health import log
from otel_ml._helper.accepting import connections
from otel_ml._helper.messages import HelperFolder

LONGEST_IDLE_S = 60.0


def serve(path: str, listening: int, owner_pid: int) -> None:
    folder = HelperFolder(Path(path))
    folder.identity.write_text(json.dumps(process.describe_self()))
    from otel_ml._helper.served_shipper import LogRelay, ServedShipper, all_shippers

    log.addHandler(LogRelay())
    lines = connections(folder, listening, owner_pid, lambda: bool(all_shippers), LONGEST_IDLE_S)
    for line in lines:
        threading.Thread(target=ServedShipper(line).serve, daemon=True).start()
