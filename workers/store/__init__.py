"""Stored results, and whether they still hold: the one store under journals, named maps and detached jobs.

In the script, `uses` lists what a function can reach, and `keys` names each item. On a worker, `tracing` notes what
each item ran and read. Together they are a result's `evidence`. `results` is the format on disk, `index` what has been
read of it, and `reuse` decides which results are still good. `former` reads what earlier releases stored.
"""
