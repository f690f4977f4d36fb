"""Named work and named clusters: `name=`, `cluster.saved`, and all of `attach`.

The files here are the script's side. `site` reads the cluster's folder, here or behind SSH, and dials the coordinator
or starts one. `driver` is the attached script. `map_handover` gives a map to the coordinator, and `map_job` reads it
back. `server` is the coordinator's process, and `work` runs maps and saved calls in it, or in an ordinary coordinator.

Who serves a name is in `workers.cluster_folder`, at the top, since a worker needs that when its coordinator has died.
"""
