"""Records as OTLP and back, and where their files go."""
