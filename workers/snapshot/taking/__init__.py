"""Taking a snapshot, in the script.

From `import workers` on, the `watcher` keeps a table of each project module: every value by its path, with when it was
written and whether an import wrote it. Before a call it compares identities and pickles, with no samples. Large values
are compared only if the call's code may reach them (`moment`). Any other is a stand-in on the worker, which gets the
value or raises. So a miss costs time or an error, and never a wrong answer. `patches` finds what the script has
replaced in libraries, and `assignments` the writes that leave a global as it was.
"""
