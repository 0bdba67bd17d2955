"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from otel_ml._base.errors import ConfigError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or raise a ConfigError that gives the install line."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In the otel_ml checkout, run: pip install ".[{extra}]"'
        ) from error
