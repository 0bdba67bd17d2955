"""Samples of the training thread, pauses for garbage collection, and dumps at a stall."""
