"""Finding the cluster that `workers top` or `workers stacks` is to show, and asking its coordinator."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from typing import Any

from workers.client.base import Client, Reply
from workers.client.session import ServiceLane
from workers.errors import WorkersError
from workers.named.site import Site, SiteLogin
from workers.net import unix
from workers.net.blocking import BlockingStream
from workers.protocol import requests
from workers.protocol.calls import Call
from workers.protocol.requests import Request
from workers.version import VERSION

# The options that say on which machine named clusters live.


def add_site_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--via", metavar="HOST", help="the SSH host on which the cluster lives")
    parser.add_argument("--ssh-config", metavar="FILE", help="the ssh_config file for --via")
    parser.add_argument("--ssh-command", metavar="COMMAND", help="the ssh program for --via")


def open_site(arguments: argparse.Namespace) -> Site:
    return Site(SiteLogin(arguments.via, arguments.ssh_config, arguments.ssh_command))


# A client that only looks at a cluster, from another process.


class MonitorClient(Client):
    my_id = 0

    def __init__(self, name: str, stream: BlockingStream, close_way: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self.name, self._stream, self._close_way, self._session = name, stream, close_way, ServiceLane(stream, self)

    def submit(self, call: Call) -> None:
        raise WorkersError("This connection is only for watching the cluster.")

    def send(self, reply: Reply | None, request: requests.Request) -> None:
        self._session.send(reply, request)

    def abandon(self, reply: Reply) -> None:
        self._session.abandon(reply)

    def close(self) -> None:
        self._stream.close()
        self._close_way()


# Finding the cluster

PATIENCE = 10.0
_NOT_ON_THIS_SYSTEM = "A script's cluster can be watched from outside only on Linux. In it, use worker_stacks()."


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="if you have several: a cluster's name, or a script's name or process id",
    )
    add_site_arguments(parser)


def reach(arguments: argparse.Namespace) -> MonitorClient:
    scripts = [] if arguments.via else unix.listed_clusters()
    if sys.platform == "win32" and not arguments.via:
        raise WorkersError(_NOT_ON_THIS_SYSTEM)
    with contextlib.ExitStack() as unless_named:
        site = unless_named.enter_context(contextlib.closing(open_site(arguments)))
        named = {claim["name"]: claim for claim in site.call("listing") if claim.get("is_alive") and "address" in claim}
        if isinstance(chosen := _chosen(scripts, list(named), arguments.name, site.place), str):
            return MonitorClient(chosen, site.dial(site.call("look", chosen)), unless_named.pop_all().close)
    if chosen.version != VERSION:
        raise WorkersError(f"{chosen.name} runs hpc-workers {chosen.version}, and this command is {VERSION}.")
    if (sock := unix.dial_cluster(chosen)) is None:
        raise WorkersError(f"{chosen.name} has just ended, or takes no connections.")
    return MonitorClient(chosen.name, BlockingStream(sock))


def ask(cluster: MonitorClient, request: Request) -> Any:
    cluster.send(reply := Reply(), request)
    if not reply.wait(PATIENCE):
        raise WorkersError(
            f"{cluster.name} did not answer in {PATIENCE:g} s. Its process is suspended, or holds the GIL."
        )
    return reply.result()


def _chosen(scripts: list[unix.Address], named: list[str], name: str | None, place: str) -> unix.Address | str:
    known: dict[str, unix.Address | str] = {one.name: one for one in scripts} | dict(zip(named, named, strict=True))
    matching = [one.name for one in scripts if name in (one.script, str(one.pid))]
    matching = list(known) if name is None else [name] if name in known else matching
    if len(matching) == 1:
        return known[matching[0]]
    if matching:
        raise WorkersError(f"Name one of these clusters: {', '.join(matching)}")
    if known:
        raise WorkersError(f"There is no cluster {name!r}{place}. You have: {', '.join(known)}")
    if place:
        raise WorkersError(f"You have no named cluster that runs{place}.")
    if sys.platform != "linux":
        raise WorkersError(_NOT_ON_THIS_SYSTEM)
    raise WorkersError(
        "You have no cluster on this machine. Run this where your script runs, once it has added workers."
        " For a named cluster on another machine, add --via HOST."
    )
