"""`prometheus://`: the latest values, served at /metrics."""
