"""`otel-ml compact`"""

import signal
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from otel_ml._base.errors import ArchiveError, ConfigError, Error
from otel_ml._cli import common, render

if TYPE_CHECKING:
    from otel_ml._read.compaction.archive import ArchiveCompaction

FOLLOW_INTERVAL_S = 60.0


def command(
    archive: common.ArchiveArgument = common.DEFAULT_ARCHIVE,
    experiment: common.ExperimentOption = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Repeat every minute, until stopped.")
    ] = False,
    prune: Annotated[
        bool,
        typer.Option(
            "--prune",
            help="Then delete the original OTLP files that the Parquet files cover. `sync` and "
            "otel_ml 0.1.0 can no longer read that data.",
        ),
    ] = False,
) -> None:
    """Make recorded data quicker to read, by adding a copy of it in Parquet.

    Jobs do this for themselves. Use it after `sync` or `import`, or on what a Collector stored. It
    is safe while a job runs.

    Example: `otel-ml compact s3://bucket/runs`
    """
    from otel_ml._read.compaction.archive import ArchiveCompaction

    compaction = ArchiveCompaction(archive, experiment, common.progress_bar())
    folders = compaction.changed_folders()
    if not (folders or follow):
        if experiment is not None:
            raise ConfigError(f"{archive} has no experiment {experiment!r}. See: otel-ml ls")
        raise ArchiveError(f"There is no OTLP in {archive}. To make some: otel-ml demo")
    if follow:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    failures = [home for home in folders if not _compact(compaction, home, prune=prune)]
    while follow:
        time.sleep(FOLLOW_INTERVAL_S)
        try:
            for home in compaction.changed_folders():
                _compact(compaction, home, prune=prune, is_quiet=True)
        except ArchiveError as error:
            _warn(f"{error} Trying again.")
    if failures:
        raise Error(f"{render.count(len(failures), 'folder')} could not be compacted in full.")


def _compact(
    compaction: "ArchiveCompaction", home: str, *, prune: bool, is_quiet: bool = False
) -> bool:
    """Returns whether all went well. One folder's trouble does not stop the others."""
    from otel_ml._ship.awaited import AwaitedSegments

    name = render.safe(home.rstrip("/") or compaction.uri)
    try:
        result = compaction.compact(home)
        if result.new_records or not is_quiet:
            for problem in result.problems:
                _warn(problem)
            values = render.count(sum(part.size.values for part in result.parts), "value")
            size = render.size(sum(part.parquet_bytes for part in result.parts))
            new = render.count(result.new_records, "new record")
            parts = render.count(len(result.parts), "part")
            print(f"{name}: {new}; {values} in {parts} ({size})", flush=True)
        if prune:
            deleted, kept = compaction.prune(home, AwaitedSegments())
            if deleted or not is_quiet:
                size = render.size(sum(entry.size for entry in deleted))
                print(f"{name}: pruned {render.count(len(deleted), 'file')} ({size})", flush=True)
                for reason, count in kept.items():
                    print(f"  kept {render.count(count, 'file')} {reason}", flush=True)
    except ArchiveError as error:
        _warn(str(error))
        return False
    return result.is_whole


def _warn(text: str) -> None:
    print(f"otel-ml: {render.safe(text)}", file=sys.stderr)
