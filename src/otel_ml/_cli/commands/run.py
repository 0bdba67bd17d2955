"""`otel-ml run`: record a job that has not been edited."""

from typing import Annotated, Any

import typer

from otel_ml._base.errors import ConfigError

# Whatever follows the command's name is the command's, even if it looks like one of our options.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def _option(*flags: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND...", help="The command to run, and its arguments."),
    ] = None,
    experiment: Annotated[
        str | None,
        _option(
            "--experiment",
            "-e",
            metavar="NAME",
            help='The group of trials that this one belongs to. Default: "default".',
        ),
    ] = None,
    trial: Annotated[
        str | None,
        _option(
            "--trial",
            "-t",
            metavar="NAME",
            help="A name for this training run. Using a name again adds an attempt to that trial. "
            "Default: the launcher's job id, or the time and a random suffix.",
        ),
    ] = None,
    params: Annotated[
        str | None, _option(metavar="JSON", help='Hyperparameters to store, as in `{"lr": 0.001}`.')
    ] = None,
    directory: Annotated[
        str | None, _option(metavar="DIR", help="The folder to record into. Default: otel-ml-data.")
    ] = None,
    send_to: Annotated[
        list[str] | None,
        _option(
            metavar="URI",
            help="Also send the data to this destination, such as s3://bucket/prefix or "
            "http://localhost:4318. Repeatable. Default: $OTEL_EXPORTER_OTLP_ENDPOINT, if "
            "set.",
        ),
    ] = None,
    capture: Annotated[
        list[str] | None,
        _option(
            metavar="NAMES",
            help="What to record, separated by commas: stacks, gc, provenance, diff, console, "
            "exits, phases, trackers. `all,-console` leaves one out. Default: all.",
        ),
    ] = None,
    alarms: Annotated[
        str | None,
        _option(metavar="FILE", help="A TOML file of alarm rules to check while the job runs."),
    ] = None,
    checkpoints: Annotated[
        str | None,
        _option(
            metavar="URI", help="The folder or s3://bucket/prefix in which `ctx.checkpoint` saves."
        ),
    ] = None,
    modes: Annotated[
        str | None,
        _option(
            metavar="JSON",
            help='Whether a metric is best at its min or max, as in `{"margin": "max"}`. Default: '
            "known from names such as loss and acc.",
        ),
    ] = None,
    rank: Annotated[
        int | None,
        _option(
            metavar="N",
            help="The rank of this process. Default: from torchrun, Slurm or MPI, or else 0.",
        ),
    ] = None,
    world_size: Annotated[
        int | None,
        _option(metavar="N", help="The number of ranks. Default: from the launcher, or else 1."),
    ] = None,
    sample_interval_s: Annotated[
        float | None,
        _option(
            metavar="SECONDS", help="Time between GPU and host readings, or 0 for none. Default: 2."
        ),
    ] = None,
    close_timeout_s: Annotated[
        float | None,
        _option(
            metavar="SECONDS", help="How long to keep sending after the job ends. Default: 10."
        ),
    ] = None,
    queue_size: Annotated[
        int | None,
        _option(
            metavar="N",
            help="How many values may wait in memory to be written. More are dropped. Default: "
            "2000000.",
        ),
    ] = None,
    max_disk_mb: Annotated[
        float | None,
        _option(metavar="MB", help="Disk space for each process's records. Default: 10000."),
    ] = None,
    strict: Annotated[
        bool | None,
        _option(
            "--strict",
            help="If the script calls init(), make flush() and close() raise when data was lost.",
        ),
    ] = None,
    handle_sigterm: Annotated[
        bool | None,
        _option(
            "--handle-sigterm",
            help="Turn SIGTERM into SystemExit in each rank, so that it closes cleanly.",
        ),
    ] = None,
    tags: Annotated[
        list[str] | None,
        _option("--tag", "--tags", metavar="NAME", help="A tag for the trial. Repeatable."),
    ] = None,
    notes: Annotated[
        str | None, _option(metavar="TEXT", help="Free text to store with the trial.")
    ] = None,
) -> None:
    """Run a training command and record it, with no changes to its code.

    Records each rank's step times, stacks, console output and exit, GPU and host readings, and
    what the script logs to W&B, TensorBoard or MLflow. Exits with the command's exit code.

    Options go before the command. Each can also be set by a variable, such as OTEL_ML_SEND_TO for
    `--send-to`.

    Example: `otel-ml run -e llama -- torchrun --nproc-per-node 8 train.py`
    """
    arguments = {name: value for name, value in locals().items() if name != "words"}
    if not words:
        raise ConfigError("Say what to run, as in: otel-ml run -- python train.py")
    from otel_ml._run.command import run

    run(words, {name: None if value == [] else value for name, value in arguments.items()})
