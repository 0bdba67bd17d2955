"""Committing one checkpoint from all ranks of a job, which talk only through the store."""
