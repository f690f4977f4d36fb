"""The user's end of a cluster: in the coordinator's process, or joined to it by a socket."""
