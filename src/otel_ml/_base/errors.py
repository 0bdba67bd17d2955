"""The exceptions that reach users."""


class Error(Exception):
    """Base of everything otel_ml raises."""


class ConfigError(Error, ValueError):
    """An argument, variable or file cannot be used. The message names the fix."""


class ArchiveError(Error):
    """An archive cannot be opened or queried."""


class TelemetryError(Error):
    """Telemetry was lost or is undelivered. Raised only under `strict=True`."""


class CheckpointError(Error):
    """A checkpoint could not be committed or restored."""
