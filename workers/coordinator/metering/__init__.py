"""Counting where the time of each worker goes. It is always on, so it must cost little."""
