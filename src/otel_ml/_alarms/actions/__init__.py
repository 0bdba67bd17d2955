"""What happens when an alarm fires."""

# An alarm that version 0.1.0 pickled names the class of its actions as being here.
from otel_ml._alarms.language.actions import Action

__all__ = ["Action"]
