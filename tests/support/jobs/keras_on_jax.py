"""What the torch backend cannot do, or does otherwise."""

from otel_ml.integrations.keras import OtelMLCallback
from support.jobs.keras_job import X, Y, fit, model

together, callback = model(steps_per_execution=3), OtelMLCallback(trial="together")
for _ in range(2):
    fit(together, callback, epochs=1, validation_data=(X, Y))
    together.evaluate(X, Y, callbacks=[callback], verbose=0)

unknown, callback = model(), OtelMLCallback(trial="unknown")
for _ in range(2):
    batches = ((X, Y) for _ in range(4))
    unknown.fit(batches, callbacks=[callback], validation_data=(X, Y), shuffle=False, verbose=0)
    unknown.evaluate(X, Y, callbacks=[callback], verbose=0)
