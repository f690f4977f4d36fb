"""Finding out beforehand that the limit on processes leaves too few threads, as a missing one would show as a hang."""

import os
import sys
import threading
import time

from workers.errors import WorkersError
from workers.threads import OWN_THREADS

FOR_A_SCRIPT = FOR_A_COORDINATOR = 6


def require_threads(count: int, purpose: str) -> None:
    """Raises WorkersError unless this process can start that many more. The limit counts all of the user's."""
    if sys.platform == "win32":
        return
    import resource

    release, started = threading.Event(), []
    try:
        for _ in range(count):
            (thread := threading.Thread(target=release.wait, name=f"{OWN_THREADS}probe", daemon=True)).start()
            started.append(thread)
    except RuntimeError:
        limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        raise WorkersError(
            f"{purpose} needs room for {count} more threads and processes, and only {len(started)} could be started."
            f" Your limit, `ulimit -u`, is {'not set' if limit == resource.RLIM_INFINITY else limit}, and a control"
            " group may have a lower one, pids.max. Raise it, or end some of your processes."
        ) from None
    finally:
        release.set()
        for thread in started:
            thread.join()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # it counts until the kernel has removed it
                time.sleep(0.001)
