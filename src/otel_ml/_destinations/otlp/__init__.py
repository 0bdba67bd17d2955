"""`http://`, `grpc://` and `otlp://`."""
