"""The table of logs."""

from typing import Any

from otel_ml._read.scope import Scope


def table(scope: Scope) -> Any:
    return scope.store.table("logs", scope.selected)
