"""Processes, pipes and signals on Linux and its kin."""
