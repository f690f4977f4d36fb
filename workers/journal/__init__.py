"""Results on disk: a map's journal, and the record files that it shares with detached jobs and named clusters."""
