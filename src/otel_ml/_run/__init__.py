"""`otel-ml run`: the command that it starts, and what happens in its Python processes."""
