"""A gang's side on the worker: one rank, with its variables, and nothing of it left for the next call."""

import asyncio
import contextlib
import ipaddress
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workers.client.base import current
from workers.errors import Requeue, WorkersError
from workers.net.listening import interfaces, listen_on
from workers.protocol import messages, requests
from workers.serialize.failures import dumps_error
from workers.worker.environment import exported
from workers.worker.running import current_call

# How the ranks of a gang learn their places, and an address of rank 0 that all of them can reach.

Meet = Callable[[Any], tuple[int, Sequence[Any]]]
"""A function that waits for all ranks. It returns this rank's number, and what each has passed."""
_LOOPBACK = "127.0.0.1"
_PROBE_SECONDS, _AFTER_THE_FIRST = 10.0, 0.5


def variables_of_rank(meet: Meet) -> dict[str, str]:
    """This rank's environment variables, as torchrun sets them.

    Raises WorkersError if the ranks cannot reach rank 0.
    """
    rank, hosts = meet(host := socket.gethostname())
    local_rank, is_spread = hosts[:rank].count(host), len(set(hosts)) > 1
    address = _agree_on_address(meet, rank, hosts, local_rank) if is_spread else _LOOPBACK
    port = meet(_free_port() if rank == 0 else None)[1][0]
    variables = {
        "RANK": rank,
        "WORLD_SIZE": len(hosts),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": hosts.count(host),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    if is_spread and "GLOO_SOCKET_IFNAME" not in os.environ and not _named_addresses():
        # Gloo offers its peers the address of the host's name, which many machines map to loopback.
        for name in _interfaces_towards(address)[:1]:
            variables["GLOO_SOCKET_IFNAME"] = name
    return {name: str(value) for name, value in variables.items()}


def _free_port() -> int:
    with listen_on("") as sock:
        return int(sock.getsockname()[1])


def _agree_on_address(meet: Meet, rank: int, hosts: Sequence[str], local_rank: int) -> str:
    with _answering() if rank == 0 else contextlib.nullcontext() as offer:
        addresses, port, token = meet(offer)[1][0]
        reached = addresses
        if rank and not local_rank:  # one for each other host
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
                reached = loop.run(_probe(addresses, port, token))
        reached_by_rank = meet(reached)[1]
    for address in addresses:
        if all(address in reached for reached in reached_by_rank):
            return str(address)
    worst = min(range(len(hosts)), key=lambda one: len(reached_by_rank[one]))
    raise WorkersError(
        f"No address of rank 0 on {hosts[0]} ({', '.join(addresses)}) can be reached by all ranks: rank {worst} on"
        f" {hosts[worst]} reaches {', '.join(reached_by_rank[worst]) or 'none'}."
        " A gang's hosts must be able to connect to each other, on any port."
    )


@contextlib.contextmanager
def _answering() -> Iterator[tuple[list[str], int, bytes]]:
    """Answer probes with a token.

    Yields this host's addresses, the port and the token. The token is needed because an address such as Docker's is
    another host's too.
    """
    token, is_over = os.urandom(16), threading.Event()
    own = [address for addresses in interfaces().values() for address in addresses if not _is_loopback(address)]

    def answer() -> None:
        while not is_over.is_set():
            with contextlib.suppress(OSError), listener.accept()[0] as peer:
                peer.sendall(token)

    with listen_on("") as listener:
        listener.settimeout(0.05)
        (thread := threading.Thread(target=answer, daemon=True)).start()
        try:
            yield list(dict.fromkeys([*_named_addresses(), *own, _LOOPBACK])), listener.getsockname()[1], token
        finally:
            is_over.set()
            thread.join()


async def _probe(addresses: Sequence[str], port: int, token: bytes) -> list[str]:
    reached: list[str] = []

    async def probe(address: str) -> None:
        with contextlib.suppress(OSError, EOFError):
            reader, writer = await asyncio.open_connection(address, port)
            with contextlib.closing(writer):
                if await reader.readexactly(len(token)) == token:
                    reached.append(address)
                    limit.reschedule(asyncio.get_running_loop().time() + _AFTER_THE_FIRST)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PROBE_SECONDS) as limit:
            await asyncio.gather(*map(probe, addresses))
    return reached


def _named_addresses() -> list[str]:
    """The addresses of this host's name, which are on the network that the site means its hosts to use."""
    try:
        found = socket.getaddrinfo(socket.gethostname(), None, socket.AF_INET, socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(entry[4][0]) for entry in found if not _is_loopback(str(entry[4][0]))]


def _interfaces_towards(address: str) -> list[str]:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.connect((address, 9))  # which sends nothing
        return [name for name, addresses in interfaces().items() if sock.getsockname()[0] in addresses]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


# The rank

_LOST_A_PEER = re.compile(r"(?i)(closed|reset) by (remote )?peer|broken pipe|remote process exited|connection refused")
"""Matches the errors of Gloo and NCCL for a lost peer, which are plain RuntimeErrors."""


def run_rank(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:

    call, client = current_call(), current()
    assert call is not None
    call.stop_clock()  # another rank may still be importing
    variables = variables_of_rank(lambda value: client.ask(requests.Meet(value)))
    call.begin_item(int(variables["RANK"]))
    with exported(variables), _leaving_no_process_group():
        try:
            try:
                if call.timeout is not None:
                    call.start_clock(call.timeout)
                return f(*args, **kwargs)
            finally:
                # The gang's stop must not tear the clean-up. The runner puts its handler back for the next call.
                signal.signal(signal.SIGINT, lambda *_: None)
        except BaseException as error:
            outcome = messages.REQUEUED if isinstance(error, Requeue) else messages.RAISED
            outcome = messages.TIMED_OUT if call.timed_out else outcome
            client.ask(requests.RankRaised(outcome, dumps_error(error, call.place), _has_lost_a_peer(error)))
            raise


def _has_lost_a_peer(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | EOFError) or type(error).__name__ == "DistNetworkError":
        return True
    return isinstance(error, RuntimeError) and bool(_LOST_A_PEER.search(str(error.args)))


@contextlib.contextmanager
def _leaving_no_process_group() -> Iterator[None]:
    """Destroy torch's default process group after the block, if the block made it.

    torch refuses to make that group twice, and its programs count on their process's end to remove it.
    """
    was_there = _has_process_group()
    try:
        yield
    finally:
        if not was_there and _has_process_group():
            sys.modules["torch.distributed"].destroy_process_group()
        elif not was_there:
            # A start that failed has used up a name, and under the next one this rank would not find the others.
            with contextlib.suppress(KeyError, AttributeError):
                sys.modules["torch.distributed.distributed_c10d"]._world.group_count = 0


def _has_process_group() -> bool:
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())
