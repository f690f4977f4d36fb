"""Tells a relay that its driver will not come back, so that it cleans up now and not when the lease ends.

A relay cannot tell a driver that was killed from a connection that was reset. So the janitor runs this module when the
driver dies, with a claim on each line of its input. If that gets through, the network works and the driver is dead.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable

from managers import janitor
from managers.remote.connection import Connection
from managers.remote.connector import Connector
from managers.remote.relay.resumable import GOODBYE
from managers.remote.search import RelayClaim, RelayGone, RelaySearch

_TRYING_TIME = 20
"""The seconds for which saying goodbye is tried. After that the relay is left to its lease."""
_ANSWER_TIME = 10


def arrange(claim: RelayClaim) -> Callable[[], None]:
    """Have goodbye said if this process dies. Returns the function that calls it off."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return janitor.leave_word([sys.executable, "-P", "-m", __name__], env, claim.to_line())


def say_goodbye(connector: Connector, claim: RelayClaim) -> None:
    """Tell the relay that its driver is gone. Blocks until that is done, or has been tried for long enough."""
    with contextlib.suppress(RelayGone, TimeoutError):
        if connection := RelaySearch(connector, claim, _ANSWER_TIME).run(_TRYING_TIME):
            connector.run(_say(connection))


async def _say(connection: Connection) -> None:
    connection.write(GOODBYE)
    try:
        await asyncio.wait_for(connection.over.wait(), _ANSWER_TIME)
    finally:
        connection.abort()


def _main() -> None:
    connector = Connector()
    threads = [threading.Thread(target=say_goodbye, args=(connector, RelayClaim.from_line(line))) for line in sys.stdin]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    _main()
