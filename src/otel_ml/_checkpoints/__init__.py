"""Checkpoints that count only once they are safe. `docs/guides/checkpoints.md` has the protocol."""
