"""Bounds on what users hand us. `docs/reference/recording.md` lists them."""

NAME_CHARS = 1_024
KEYS_PER_REPORT = 50_000
NESTING = 32
METRIC_NAMES_PER_WRITER = 200_000
PARAMS_BYTES = 1 << 20
TEXT_CHARS = 64 << 10
MEDIA_BYTES = 2 << 20  # One histogram, text, table or image, as it is stored.
MEDIA_SNAPSHOT_BYTES = 32 << 20  # The copy of one, before it is encoded.
TAG_CHARS, TAGS_PER_TRIAL = 256, 100
MEDIA_MEMORY_BYTES = 128 << 20  # All those of a process that are not yet on disk.
LIVE_SERIES = 50_000
SPARE_DISK_BYTES = 1 << 30  # Parts that nobody asked for leave this much of a disk free.
DECOMPRESSED_BYTES = 256 << 20
STEP_RANGE = range(-(2**63), 2**63)
