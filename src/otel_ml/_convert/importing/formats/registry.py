"""The table of formats. To add one, write a `LogFormat` in a file beside this one and list it."""

from otel_ml._convert.importing.formats import (
    json_logs,
    printed_logs,
    tables,
    tensorboard,
    trainer,
    tune,
)
from otel_ml._convert.importing.formats.open_log import OpenLog
from otel_ml._convert.importing.formats.protocol import LogFormat, LogReader

# The first to claim a name, or to offer a reader, has the file. Binary formats go before those that
# look at a file's first lines, and printed logs go last because they take anything.
FORMATS: tuple[LogFormat, ...] = (
    tensorboard.TensorBoardFormat(),
    tune.TuneFormat(),
    trainer.TrainerFormat(),
    json_logs.JsonFormat(),
    tables.TableFormat(),
    printed_logs.PrintedFormat(),
)


def format_of(file_name: str) -> LogFormat:
    """The format whose traits hold for a file. One that the user names may be called anything."""
    return next((each for each in FORMATS if each.claims(file_name)), FORMATS[-1])


def reader_for(log: OpenLog) -> LogReader:
    """Also gives `log.parsed` its format's name. Raises Unreadable."""
    by_name = format_of(log.file_name)
    # Text that looks like a table is still the user's to describe.
    is_text = by_name is FORMATS[-1] or (log.named and by_name is not FORMATS[0])
    for log_format in FORMATS[-1:] if log.options.patterns and is_text else FORMATS:
        if reader := log_format.reader_for(log):
            log.parsed.kind = log_format.name
            return reader
    raise AssertionError("The last format takes every file.")
