"""Finding the cluster that `workers top` or `workers stacks` is to show, and asking its coordinator."""

import argparse
import sys
from typing import Any

from workers.client.base import Reply
from workers.client.onlooker import Onlooker
from workers.errors import WorkersError
from workers.net import doors
from workers.protocol.requests import Request
from workers.version import VERSION

PATIENCE = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a script's name or process id, if you run several")


def reach(arguments: argparse.Namespace) -> Onlooker:
    address = _chosen(doors.listed(), arguments.name)
    if address.version != VERSION:
        raise WorkersError(f"{address.name} runs hpc-workers {address.version}, and this command is {VERSION}.")
    if (sock := doors.dial(address)) is None:
        raise WorkersError(f"{address.name} has just ended, or takes no connections.")
    return Onlooker(address.name, sock)


def ask(cluster: Onlooker, request: Request) -> Any:
    cluster.send(reply := Reply(), request)
    if not reply.wait(PATIENCE):
        raise WorkersError(
            f"{cluster.name} did not answer in {PATIENCE:g} s. Its process is suspended, or holds the GIL."
        )
    return reply.result()


def _chosen(addresses: list[doors.Address], name: str | None) -> doors.Address:
    exact = [one for one in addresses if one.name == name]
    matching = exact or [one for one in addresses if name in (None, one.script, str(one.pid))]
    if len(matching) == 1:
        return matching[0]
    if matching:
        raise WorkersError(f"Name one of these clusters: {', '.join(one.name for one in matching)}")
    if addresses:
        raise WorkersError(f"There is no cluster {name!r}. You have: {', '.join(one.name for one in addresses)}")
    if sys.platform != "linux":
        raise WorkersError("A script's cluster can be watched from outside only on Linux. In it, use worker_stacks().")
    raise WorkersError(
        "You have no cluster on this machine. Run this where your script runs, once it has added workers."
    )
