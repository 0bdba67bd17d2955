"""The helper process, which sees what a process cannot see of itself."""
