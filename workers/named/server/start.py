"""Becoming a named cluster's coordinator, in a process that no terminal, login or script takes down with it."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from workers import cluster_folder
from workers.cluster_folder import Claim, FolderError
from workers.errors import WorkersError
from workers.protocol.handshake import Versions
from workers.threads import OWN_THREADS

# Finding out beforehand that the limit on processes leaves too few threads, as a missing one would show as a hang.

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


# The process

_LONGEST_LOG = 1 << 20


def main(
    name: str, lease: float | None, default_lease: float, credentials: tuple[bytes, bytes, bytes], packages: list[str]
) -> NoReturn:
    """Prints a line of JSON once the cluster is served, by this process's child or by another, or cannot be."""
    assert sys.platform != "win32"
    try:
        require_threads(FOR_A_COORDINATOR, "Its coordinator")
    except WorkersError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        os._exit(0)
    hears, says = os.pipe()
    if os.fork():
        os.close(says)
        os.write(1, os.read(hears, 1 << 16) or b'{"error": "Its coordinator was killed as it started."}\n')
        os._exit(0)
    os.close(hears)
    os.setsid()

    def say(**verdict: Any) -> None:
        with contextlib.suppress(OSError):
            os.write(says, json.dumps(verdict).encode() + b"\n")

    try:
        _serve(name, lease, default_lease, credentials, packages, lambda: say(value=None))
    except (FolderError, OSError) as error:
        say(error=f"Its coordinator could not start: {error}")
    except BaseException:
        say(error=f"Its coordinator could not start:\n{traceback.format_exc()[-4000:]}")
        traceback.print_exc()
    finally:
        os._exit(0)  # a tidy exit would collect the shared values, and with them remove their files


def _serve(
    name: str,
    lease: float | None,
    default_lease: float,
    credentials: tuple[bytes, bytes, bytes],
    packages: list[str],
    say_served: Callable[[], None],
) -> None:
    folder, former = cluster_folder.path_of(name, make=True), cluster_folder.examine(name)
    has_died = former.get("state") in (cluster_folder.STARTING, cluster_folder.SERVING)
    lease = lease or (former["lease"] if has_died else default_lease)
    fields = {"state": cluster_folder.STARTING, "versions": Versions.here(), "lease": lease, "packages": packages}
    if former["is_alive"] or (claim := Claim.take(folder, former.get("generation", 0), fields)) is None:
        return say_served()
    _leave_the_starter(folder)
    from workers.named.server.serving import run

    run(claim, former if has_died else None, credentials, say_served)


def _leave_the_starter(folder: str) -> None:
    path = os.path.join(folder, cluster_folder.LOG)
    is_long = os.path.exists(path) and os.path.getsize(path) > _LONGEST_LOG
    with open(os.devnull) as nothing, open(path, "w" if is_long else "a") as log:
        for source, descriptor in ((nothing, 0), (log, 1), (log, 2)):
            os.dup2(source.fileno(), descriptor)
    os.chdir(os.path.expanduser("~") if os.path.isdir(os.path.expanduser("~")) else "/")
