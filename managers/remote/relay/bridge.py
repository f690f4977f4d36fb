"""What a later login runs in place of a relay: it finds the waiting one, and passes bytes between it and the driver."""

import asyncio
import os
import queue
import socket
from typing import TYPE_CHECKING

from managers.remote.relay import network
from managers.remote.relay.channel import Deadline, greet
from managers.remote.relay.commands import in_thread
from managers.remote.relay.door import TlsChannel, tls_context

if TYPE_CHECKING:
    import ssl

FOUND, GONE, OUT_OF_REACH = "found", "gone", "out of reach"
_KNOCK_TIME = 5


def main(machine: str, hosts: "list[str]", port: int, key: str, patience: float) -> None:
    """Find the relay on `machine`, which has the addresses `hosts`, and pass bytes on.

    `patience` is how long to wait for a driver that is cut off.
    """
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    own = network.addresses()
    # Machines may have an address in common, such as that of a container bridge.
    elsewhere = [host for host in hosts if host not in own]
    here = machine == socket.gethostname() and (not hosts or elsewhere != hosts)
    try:
        relay = TlsChannel(_first_to_answer(["127.0.0.1"] if here else elsewhere, port, tls_context(key, server=False)))
    except (OSError, ImportError) as error:
        outcome = GONE if here and isinstance(error, ConnectionRefusedError) else OUT_OF_REACH
        greet(outcome=outcome, machine=socket.gethostname(), error=str(error))
        os._exit(0)
    driver = greet(outcome=FOUND)
    driver.on_data, relay.on_data = relay.write, driver.write
    driver.on_end = relay.on_end = lambda: os._exit(0)
    Deadline(driver.is_cut_off, patience)
    loop.run_forever()


def _first_to_answer(hosts: "list[str]", port: int, context: "ssl.SSLContext") -> "ssl.SSLSocket":
    outcomes: queue.Queue[ssl.SSLSocket | OSError] = queue.Queue()

    def knock(host: str) -> None:
        try:
            outcomes.put(context.wrap_socket(socket.create_connection((host, port), _KNOCK_TIME)))
        except OSError as error:
            outcomes.put(error)

    for host in hosts:
        in_thread(knock, host)
    failure = OSError("it has no address that leads there")
    for _ in hosts:
        outcome = outcomes.get()
        if not isinstance(outcome, OSError):
            return outcome
        failure = outcome
    raise failure
