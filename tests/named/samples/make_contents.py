"""Ends the cluster `scan` with a channel and kept values in `saved`. It made contents-1."""

from workers import ANY, RemoteChannel, add_workers, attach, remote_keep

cluster = attach("scan")
add_workers(1)
cluster.saved["failed"] = remote_keep(abs, 9, 1)  # there is no such worker
cluster.saved["channel"] = channel = RemoteChannel(2)
channel.put("first")
channel.put(kept := remote_keep(abs, ANY, -42))
channel.close()
kept.get()
cluster.close()
