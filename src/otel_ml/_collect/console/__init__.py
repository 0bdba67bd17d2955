"""Turns the bytes that a process prints into lines worth keeping."""
