"""Ray Tune, Ray Train and the cluster they run on. See `docs/guides/ray.md`."""

import importlib
from typing import TYPE_CHECKING, Any

from otel_ml._base.extras import require
from otel_ml._model.cluster import ClusterStatus
from otel_ml._ray.status import cluster_status

if TYPE_CHECKING:
    from otel_ml.integrations.ray._train import TrainCallback
    from otel_ml.integrations.ray._tune import TuneCallback

__all__ = ["ClusterStatus", "TrainCallback", "TuneCallback", "cluster_status"]


def __getattr__(name: str) -> Any:
    # On demand: each node's agent imports this package, and Tune brings pandas with it.
    if (library := {"TuneCallback": "tune", "TrainCallback": "train"}.get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require(f"ray.{library}", extra="ray", purpose=name)
    return getattr(importlib.import_module(f"{__name__}._{library}"), name)
