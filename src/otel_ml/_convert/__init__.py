"""Other tools' logs into an archive, and an archive out to TensorBoard."""
