"""How a script or a `with` block ends: what it waits for if all went well, and what Ctrl-C does meanwhile."""

import sys
import threading
import time
import traceback
from collections.abc import Callable

from workers import cpython
from workers.api.channel import RemoteChannel
from workers.client.state import pending_of
from workers.driver.driver import Driver
from workers.errors import WorkersError
from workers.observe.notices import notify
from workers.protocol import requests

_SAID_AFTER, _LONGEST_PAUSE = 0.3, 0.2
_BLOCKED_FOR = 0.5
"""For how many seconds calls must be seen to wait, as they may only be between two steps."""


def end(driver: Driver, close: Callable[[], object], error: BaseException | None, group: str | None = None) -> None:
    """`close` a cluster or one of its groups. `error` is what ends the script or the block."""
    try:
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                _wait_for_remote_do(driver, group)
        finally:
            if isinstance(error, KeyboardInterrupt) or isinstance(sys.exception(), KeyboardInterrupt):
                driver.hurry(group)
            close()
    except KeyboardInterrupt:
        driver.hurry(group)
        raise


def _wait_for_remote_do(driver: Driver, group: str | None) -> None:
    if threading.current_thread() in driver.running_here.copy().values():  # it would wait for itself
        return
    began = moved_at = time.monotonic()
    has_said = False
    while driver.is_connected and time.monotonic() < moved_at + _BLOCKED_FOR:
        here = driver.running_here.copy()
        others = [one for one in threading.enumerate() if not one.daemon and one is not threading.main_thread()]
        only_waits = all(map(_only_waits, {*here.values(), *others} - {threading.current_thread()}))
        own = driver.list_background()
        is_busy_here = not only_waits and not pending_of(driver).background().isdisjoint(here)
        try:
            can_progress = driver.ask(requests.CanProgress(own, group, only_waits))
        except WorkersError:  # the cluster is gone
            return
        if can_progress is None:
            return
        if can_progress or is_busy_here:
            moved_at = time.monotonic()
        if not has_said and moved_at > began + _SAID_AFTER:
            has_said = True
            notify("waiting for the calls of remote_do to finish. Ctrl-C skips them.")
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, _LONGEST_PAUSE))


def _only_waits(thread: threading.Thread) -> bool:
    """Whether the thread waits with no timeout for a channel or for another thread, as on a queue or an event."""
    frames = [frame for frame, _ in traceback.walk_stack(top)] if (top := cpython.frame_of(thread)) else []
    if frames and frames[0].f_code is threading.Condition.wait.__code__:
        return frames[0].f_locals["timeout"] is None
    in_channel = (frame for frame in frames if frame.f_code is RemoteChannel._blocked.__code__)
    return any(frame.f_locals["request"].timeout is None for frame in in_channel)
