"""Fills the cluster `scan`, and ends it. Run it in an empty folder for each new format.

format-1 was made by a copy of the library whose version read 0.0, so that today's takes it for an earlier release's.
"""

import contextlib
import os
import pathlib

from workers import ANY, add_workers, attach, pmap, remote_call, share

cluster = attach("scan")
add_workers(1)
pmap(pow, range(4), [2] * 4, name="squares")
pathlib.Path("a").write_bytes(bytes(1))
with contextlib.suppress(FileNotFoundError):
    pmap(os.path.getsize, ["a", "b"], name="half")
cluster.saved["number"] = remote_call(abs, ANY, -42)
cluster.saved["failed"] = remote_call(divmod, ANY, 1, 0)
cluster.saved["settings"] = share({"rate": 0.5})
cluster.saved["failed"].exception()
cluster.close()
