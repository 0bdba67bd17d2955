"""A small, real experiment for `otel-ml demo`."""

from otel_ml._cli.demo.experiment import run

__all__ = ["run"]
