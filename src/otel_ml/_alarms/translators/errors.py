"""The error that both translators raise."""

from otel_ml._base.errors import ConfigError


class NotTranslatable(ConfigError):
    """The translated alarm would fire at other times, or do other things. The message says why."""
