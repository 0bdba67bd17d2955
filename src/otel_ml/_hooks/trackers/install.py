"""The list of trackers."""

from otel_ml._hooks.trackers import mlflow, tensorboard, wandb


def install() -> None:
    wandb.install()
    tensorboard.install()
    mlflow.install()
