"""What the importer asks of a kind of log.

A file's name decides which trial it belongs to, and which format's traits hold for it. Its contents
decide who reads it, since `job.log` may be a table.
"""

import os
from typing import NamedTuple, Protocol

from otel_ml._convert.importing.formats.open_log import OpenLog


class TrialPlace(NamedTuple):
    home: str  # Files with the same home are one trial.
    named_after: str  # The trial's name is this path, from the root of the import.
    takes_sidecars: bool = True


class LogReader(Protocol):
    """Reads one file, and is kept for as long as that file only grows."""

    def read(self, log: OpenLog) -> int | None:
        """Add what is new to `log.parsed`. Raises Unreadable.

        Returns how many bytes are now read, or None if the next reading must start over.
        """

    def check(self, log: OpenLog) -> None:
        """Raises NotALog if what has been read so far is no training log."""
        return None


class LogFormat(Protocol):
    """Subclass it for the defaults. Most need only `name`, `extensions` and `reader_for`."""

    name: str  # As the summary shows it.
    extensions: tuple[str, ...] = ()  # In lower case, with the dot.
    shares_folder: bool = False  # All such files in a folder are one trial.
    has_subfolders: bool = False  # One run may write to several folders: see --trial-depth.
    main_file: str = ""  # In lower case. It is read before the other files of its folder.
    repeats_history: bool = False  # Each file holds all that the earlier ones of its trial hold.
    may_end_mid_row: bool = True  # The last row may be half written, and so change later.

    def claims(self, file_name: str) -> bool:
        """Whether a file in a tree is taken for a log of this format."""
        return file_name.lower().removesuffix(".gz").endswith(self.extensions)

    def reader_for(self, log: OpenLog) -> LogReader | None:
        """A reader, or None to leave the file to a later format. Raises Unreadable."""

    def place(self, path: str, *, folder_is_trial: bool) -> TrialPlace:
        """`folder_is_trial` tells whether any file beside this one has `shares_folder`."""
        folder, file_name = os.path.split(path)
        if self.shares_folder:
            return TrialPlace(home=folder, named_after=folder)
        unpacked = file_name[:-3] if file_name.lower().endswith(".gz") else file_name
        stem, dot, extension = unpacked.rpartition(".")
        has_extension = stem and dot + extension.lower() in self.extensions
        return TrialPlace(path, os.path.join(folder, stem) if has_extension else path)

    def why_ignored(self, file_name: str) -> str | None:
        """For files that the same tool writes, and that another format would take for logs."""
        return None

    def why_redundant(self, file_name: str) -> str | None:
        """For files that are read only if `main_file` gives nothing."""
        return None

    def writer_of(self, file_name: str) -> tuple[str, str]:
        """The host and the process that wrote a file, each "" if unknown."""
        return "", ""
