"""Instruments. `make bench`, `make growth` and `make chaos` run them; docs/performance.md has the figures."""
