"""The list of hooks."""

import functools


def install(capture: frozenset[str]) -> None:
    for name in sorted(capture):
        _install_once(name)


@functools.cache
def _install_once(name: str) -> None:
    if name == "phases":
        from otel_ml._hooks.phases import install as phases

        phases.install()
    elif name == "trackers":
        from otel_ml._hooks.trackers import install as trackers

        trackers.install()
