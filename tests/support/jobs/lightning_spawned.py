"""A fit and a test, each in processes that Lightning starts for it."""

import contextlib
import sys

import otel_ml
from otel_ml.integrations.lightning import OtelMLCallback
from support.jobs.lightning_job import Model, loader, trainer

if __name__ == "__main__":
    strategy, given = sys.argv[1:]
    with otel_ml.init() if given == "context" else contextlib.nullcontext() as ctx:
        job, model = trainer(OtelMLCallback(ctx), devices=2, strategy=strategy), Model()
        job.fit(model, loader())
        job.test(model, loader())
