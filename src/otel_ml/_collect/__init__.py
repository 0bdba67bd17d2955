"""What a job does not report itself: its launcher, GPUs, host and process."""
