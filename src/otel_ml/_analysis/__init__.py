"""What held an experiment back. `docs/guides/why.md` gives the rule for each kind of finding."""

from otel_ml._analysis.diagnosis import Diagnosis, diagnose, findings

__all__ = ["Diagnosis", "diagnose", "findings"]
