"""What a run says about itself: the body of its start event."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Purpose = Literal["training", "evaluation"]
# Under `otel-ml run`, of a run that is not known to train: the command as a whole, a Python
# process that may yet train, or one that has gone on under other names.
Role = Literal["command", "candidate", "moved"]


def _stored(kind: Any, default: Any = None, *, key: str | None = None) -> Any:
    """A field that is kept under `key`, and is read only if it has the type `kind`."""
    make = default if callable(default) else lambda: default
    return field(default_factory=make, metadata={"kind": kind, "key": key})


@dataclass(frozen=True, slots=True)
class RunInfo:
    """`docs/internals/format.md` lists the stored keys. Any of them may be missing."""

    params: Mapping[str, Any] = _stored(Mapping, dict)
    attributes: Mapping[str, Any] = _stored(Mapping, dict)
    modes: Mapping[str, str] = _stored(Mapping, dict)
    tags: Sequence[str] = _stored(list | tuple, tuple)
    notes: str | None = _stored(str)

    # Where it runs. `host` and `pid` are set when a driver records for another process.
    launch: str | None = _stored(str)  # Shared by the ranks of one start.
    world_size: int | None = _stored(int)
    host: str | None = _stored(str)
    pid: int | None = _stored(int)
    gpus: Sequence[Mapping[str, Any]] = _stored(list | tuple, tuple)
    process: Mapping[str, Any] = _stored(Mapping, dict)  # The writer's, to tell if it has died.

    # Its part in the trial.
    is_worker: bool = _stored(bool, False, key="guest")  # It joins another run's attempt.
    # Set in a forked child or a pool's worker. Only `params` count, as additions to the run's.
    from_child: bool = _stored(bool, False, key="child")
    under_ray: bool = _stored(bool, False, key="ray")
    unnamed: bool = _stored(bool, False)  # The trial's name is one that we made up.
    has_trials: bool = _stored(bool, False)  # It has called `ctx.trial()`.
    purpose: Purpose | None = _stored(str)  # Without it, the run's reports decide.  # noqa: RUF009
    follows: str | None = _stored(str)  # The id of a run that is known to have started earlier.

    # Set by `otel-ml run`.
    invocation: str | None = _stored(str)  # Shared by all the processes of one command.
    role: Role | None = _stored(str)  # noqa: RUF009

    # Set by `otel-ml import`.
    source: Mapping[str, Any] = _stored(Mapping, dict)
    reopened: bool = _stored(bool, False)  # Cancels the run's earlier end.

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> "RunInfo":
        found = {name: body[key] for name, key, kind in _FIELDS if isinstance(body.get(key), kind)}
        return cls(**found)

    def body(self) -> dict[str, Any]:
        return {key: getattr(self, name) for name, key, _ in _FIELDS}

    def changed(self, **changes: Any) -> "RunInfo":
        return dataclasses.replace(self, **changes)


_FIELDS = [
    (one.name, one.metadata["key"] or one.name, one.metadata["kind"])
    for one in dataclasses.fields(RunInfo)
]
