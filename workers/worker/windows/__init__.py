"""Processes, pipes and signals on Windows."""
