"""The coordinator: workers, launches, the queue of calls, and the values behind handles. It opens no payload.

It is an asyncio loop around a `core` that has no I/O. The loop's thread never unpickles the user's types, runs
callbacks or writes to a terminal; helper threads do. It writes to disk only for named work, and for output that a slow
reader has left.

`Coordinator.__init__` builds the core, and hands each class here the parts of it that the class uses. No other code
takes a part from the core, or assigns a field of either. A lone caller may run the loop's work itself: see `shortcut`.

Every request enters at `Coordinator.serve`. `roster` answers those about workers and groups, and `services` those about
calls, handles and channels. For a launch, the core makes an order, and `manager_calls` gives it to the manager with a
fresh cookie. The manager runs a one-line command, and feeds it what `bootstrap` made: the cookie, and the library
unless the worker is local. The order polls the manager only while workers are awaited. `admission` runs the handshake,
or dials a worker that has printed where it listens. The core gives the worker its id, and `replay` sends its first
calls. A script's first local workers are launched before any of this is imported: see `head_start`.

On Linux a local runner also has a *direct line*, a Unix socket (`links`). A call takes it if the supervisor would have
nothing to watch: it has no timeout, and nothing waits behind it. In a named cluster the supervisor also keeps answers
for a successor, so there it must be a call that cannot outlive its script. The result comes back that way unless the
supervisor has had something to say meanwhile, such as the call's output. The coordinator empties the line before it
acts on any word from the supervisor, so neither way overtakes the other. Interrupts and deaths remain the supervisor's.
A runner that uses `channels` gets a second line for those, which is emptied before its other requests are served.

`keeping` moves kept values off a worker that is to go. `stuck_calls` ends deadlocks, and tells work that only waits
from work that gets on, for the lease and for a script's end.
"""

import managers

if not hasattr(managers, "exports"):
    raise ImportError(f"{managers!r} hides the `managers` package of hpc-workers. Rename that file or folder.")
