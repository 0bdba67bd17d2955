"""The way from a report to the journal on disk."""
