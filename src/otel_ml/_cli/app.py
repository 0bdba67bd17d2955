"""The entry point: finds the commands, runs one, and turns errors into exit codes."""

import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from otel_ml._base.errors import ConfigError, Error
from otel_ml._cli import commands
from otel_ml._cli.render import safe
from otel_ml._version import __version__

_HELP_FLAGS = ["-h", "--help"]
# The sections of `otel-ml --help`, in order.
_COMMANDS_BY_SECTION = {
    "Start here": ("run", "ls", "why", "ui", "demo"),
    "Look closer": ("show", "logs", "diff", "sql"),
    "Move data": ("import", "export", "sync", "compact"),
    "Organise trials": ("tag", "note", "rename", "rm"),
    "Monitor and set up": ("watch", "status", "cloudwatch", "doctor"),
}
_SECTION_OF = {name: section for section, names in _COMMANDS_BY_SECTION.items() for name in names}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `otel-ml`. Ends with SystemExit: 2 for wrong use, 1 for any other failure."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    for stream in (sys.stdout, sys.stderr):
        # A name that the terminal's encoding lacks must not end the listing.
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="replace")
    log, warnings = logging.getLogger("otel_ml"), _Warnings(logging.WARNING)
    log.addHandler(warnings)
    try:
        try:
            modules = _modules()
            named = [modules[name] for name in arguments[:1] if name in modules]
            _build(named or modules.values())(arguments, prog_name="otel-ml")
        finally:
            if sys.stdout:  # None if it was closed.
                sys.stdout.flush()
    except Error as error:
        print(f"otel-ml: {safe(error, lines=True)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    finally:
        log.removeHandler(warnings)


def _modules() -> dict[str, str]:
    """The module of each command, in the order of the help."""
    found = {
        module.name.rstrip("_"): module.name
        for module in pkgutil.iter_modules(commands.__path__)
        if not module.name.startswith("_")
    }
    return {name: found[name] for name in (*_SECTION_OF, *found) if name in found}


def _build(modules: Iterable[str]) -> typer.Typer:
    class InOrder(typer.core.TyperGroup):
        """Typer lists groups after all plain commands."""

        def list_commands(self, ctx: object) -> list[str]:
            return [name for name in _modules() if name in self.commands]

        def make_context(self, *args: Any, **kwargs: Any) -> Any:
            _hide_type_names(self)
            return super().make_context(*args, **kwargs)

    app = typer.Typer(
        cls=InOrder,
        callback=_root,
        add_completion=False,
        no_args_is_help=True,
        rich_markup_mode="markdown",
        pretty_exceptions_enable=False,  # Locals hold params, headers and credentials.
        context_settings={"help_option_names": _HELP_FLAGS},
    )
    for name in modules:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        word = name.rstrip("_")
        section = _SECTION_OF.get(word)
        if hasattr(module, "command"):
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(word, context_settings=settings, rich_help_panel=section)(module.command)
        else:
            app.add_typer(module.app, name=word, rich_help_panel=section)
    return app


def _hide_type_names(command: Any) -> None:
    """Typer writes `<bool>` after a flag, as if it took a value."""
    for param in command.get_params(typer.Context(command, help_option_names=_HELP_FLAGS)):
        if getattr(param, "is_flag", False):
            param.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_type_names(subcommand)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"otel-ml {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Record ML training, and find out why it was slow or failed.

    Record a job: `otel-ml run -- python train.py`. Then try `otel-ml ls`, `otel-ml why` and
    `otel-ml ui`. With no job at hand, start with `otel-ml demo`.

    A trial is one training run with its restarts, and an experiment is a group of trials. They are
    stored in an archive, by default the folder otel-ml-data.

    For a command's options and an example: `otel-ml COMMAND --help`
    """


class _Warnings(logging.Handler):
    """Warnings quote file and metric names, which must not drive the terminal."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(safe(self.format(record), lines=True), file=sys.stderr)
        except Exception:
            self.handleError(record)
