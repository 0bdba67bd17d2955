"""`init`, `MetricsContext` and `Archive`: the only place that wires the parts together."""
