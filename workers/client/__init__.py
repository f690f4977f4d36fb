"""What any process has in order to use a cluster, be it the script or a runner: futures, packing, and handles' values.

`base` is the interface, and `state` what features keep for each client. A runner and an attached script send their
requests over a socket (`session`).

A call is pickled in the caller's thread (`packing`), into a `FutureCall` (`future`). Futures among its arguments are
pickled as gaps, and `submitting` holds the call back until their results can be appended, still pickled. A nested call
that waits so may outlive its caller. It therefore carries a `CallOrigin`, a value of the coordinator that keeps the
caller's snapshot alive. If it is to run inline, it is queued and *offered*: a thread that waits for it withdraws it and
runs it. Unless a result is plain data with no output, a helper thread unpickles it.

The coordinator owns what handles and channels stand for, and Python's reference counts decide how long. A payload lists
the handles in it, each link counts those that cross it, and a runner reports when it drops one (`holders`). A runner
that dies drops all. `buffer_cache` puts such references in place of large buffers, for as long as those are unchanged.

One runner on each host fetches a large shared value, into memory that the others map (`host_copy`). It asks the
coordinator for a source, and is given an earlier host that serves nobody, or else takes the value from the coordinator
piece by piece. A holder passes on whatever part has arrived (`transfers`), so the hosts form a chain. If a link fails,
the reader asks again and goes on at the same byte. A kept value is pickled for each reader and offered in the same way.
The handles inside a value always pass the coordinator, which counts them.
"""
