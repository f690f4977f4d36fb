"""Stand-ins for schedulers that cannot be installed: one engine that really runs jobs, and each system's commands."""
