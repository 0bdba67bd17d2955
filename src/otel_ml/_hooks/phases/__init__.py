"""The steps and phases of a PyTorch loop."""
