"""How the user asked for logs to be read."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ImportOptions:
    wanted: Sequence[str] = ()  # From --metric.
    patterns: Sequence[re.Pattern[str]] = ()
    trial_depth: int | None = None
    splits_runs: bool = True  # Whether a table with a column per run gives a trial per run.

    def asking_for(self, *spellings: str) -> list[str]:
        """Each --metric that fits a name."""
        return [
            wanted
            for wanted in self.wanted
            if any(name == wanted or fnmatch.fnmatchcase(name, wanted) for name in spellings)
        ]
