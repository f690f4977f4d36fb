"""The coordinator's decisions. No I/O, clock or thread: events come in as calls, and actions go to `Outside`."""
