"""Alarms as users write them: conditions, actions and rule files."""
