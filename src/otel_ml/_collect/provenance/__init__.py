"""What made a run: its command, code, packages and machine."""
