"""Hooks into other libraries. None is installed unless `capture` or `otel-ml run` asks for it."""
