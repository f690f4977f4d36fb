"""The public names, one file for each group of them. They check what the user passed, and hand it to a feature below.

`exiting` is what the end of a script or a `with` block waits for. `map_run` runs a map in its caller, and `map_jobs`
chooses where a `remote_map` runs.
"""
