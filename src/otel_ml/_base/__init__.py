"""What every layer needs: errors, limits, settings, health, pacing and files."""
