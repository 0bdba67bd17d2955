"""Folders and S3 behind one interface, with one address syntax."""
