"""Who takes a large value from whom. The bytes themselves go from host to host."""
