"""The snapshot: a call sees the script's code, module data, settings and variables as they were when it was made.

In the script, the `watcher` keeps a table of each module's values (`tables`), and names their digests in a `manifest`.
On a worker, the `follower` imports the same sources and makes each module equal to its table (`copies`).
"""
