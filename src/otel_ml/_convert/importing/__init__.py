"""`otel-ml import`: other tools' logs into an archive."""
