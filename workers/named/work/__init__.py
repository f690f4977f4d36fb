"""The work that belongs to a cluster and not to a script: named maps, and all else in `cluster.saved`.

Each item and result is a payload of its own, so the coordinator can batch, retry and store them unopened. It records
which worker is sent which batch before it sends it. A stage gets its inputs appended to its arguments, still pickled.
"""
