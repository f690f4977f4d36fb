"""The worker: a supervisor that owns the link, and a runner that runs the calls."""
