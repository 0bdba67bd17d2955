"""Copies of what a script logs through other trackers."""
