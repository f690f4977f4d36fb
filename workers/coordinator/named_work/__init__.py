"""Work that belongs to the cluster and not to a client: named maps, and all else in `cluster.saved`."""
