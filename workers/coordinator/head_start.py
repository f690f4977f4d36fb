"""A script's first local workers are launched before the coordinator is imported, so that both import at once.

Their connections wait at a port that nobody serves yet. The group's first order takes over the port and the launches.
"""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import managers
from managers.base import ClusterManager
from managers.launch import Launch, ManagerError, Request
from workers.coordinator import bootstrap
from workers.net.listening import Port, loopback_port
from workers.signal_handlers import undisturbed


class HeadStart(NamedTuple):
    cookie: str
    port: Port
    launches: Sequence[Launch]


head_starts: dict[int, HeadStart] = {}
"""The head starts, by the id of the manager. Whoever removes one must end its launches and close its port."""


@contextlib.contextmanager
def launched(count: int | None, connect_timeout: float) -> Iterator[ClusterManager]:
    """Launch local workers, and give their manager. They end with the block, unless an order has taken them over."""
    manager = managers.LocalManager(count)
    try:
        with contextlib.suppress(ManagerError, OSError, RuntimeError):  # the order tries again, and reports it
            undisturbed(_launch, manager, connect_timeout)
        yield manager
    finally:
        if unused := head_starts.pop(id(manager), None):
            for launch in unused.launches:
                launch.cancel()
            unused.port.listener.close()


def _launch(manager: ClusterManager, connect_timeout: float) -> None:
    cookie, port = bootstrap.new_cookie(), loopback_port()
    secret = bootstrap.secret(manager, cookie, connect_timeout)
    try:
        launches = manager.launch(Request("workers", bootstrap.ARGS, secret, lambda: port.address, socket.socket.close))
    except BaseException:
        port.listener.close()
        raise
    head_starts[id(manager)] = HeadStart(cookie, port, launches)
