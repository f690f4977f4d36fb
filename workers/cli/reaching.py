"""Finding the cluster that `workers top` or `workers stacks` is to show, and asking its coordinator."""

import argparse
import contextlib
import sys
from typing import Any

from workers.cli import login
from workers.client.base import Reply
from workers.client.onlooker import Onlooker
from workers.errors import WorkersError
from workers.net import doors
from workers.net.blocking import Stream
from workers.protocol.requests import Request
from workers.version import VERSION

PATIENCE = 10.0
_NOT_ON_THIS_SYSTEM = "A script's cluster can be watched from outside only on Linux. In it, use worker_stacks()."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="if you have several: a cluster's name, or a script's name or process id",
    )
    login.add_arguments(parser)


def reach(arguments: argparse.Namespace) -> Onlooker:
    scripts = [] if arguments.via else doors.listed()
    if sys.platform == "win32" and not arguments.via:
        raise WorkersError(_NOT_ON_THIS_SYSTEM)
    with contextlib.ExitStack() as unless_named:
        site = unless_named.enter_context(contextlib.closing(login.site(arguments)))
        named = {claim["name"]: claim for claim in site.call("listing") if claim.get("is_alive") and "address" in claim}
        if isinstance(chosen := _chosen(scripts, list(named), arguments.name, site.place), str):
            return Onlooker(chosen, site.dial(site.call("look", chosen)), unless_named.pop_all().close)
    if chosen.version != VERSION:
        raise WorkersError(f"{chosen.name} runs hpc-workers {chosen.version}, and this command is {VERSION}.")
    if (sock := doors.dial(chosen)) is None:
        raise WorkersError(f"{chosen.name} has just ended, or takes no connections.")
    return Onlooker(chosen.name, Stream(sock))


def ask(cluster: Onlooker, request: Request) -> Any:
    cluster.send(reply := Reply(), request)
    if not reply.wait(PATIENCE):
        raise WorkersError(
            f"{cluster.name} did not answer in {PATIENCE:g} s. Its process is suspended, or holds the GIL."
        )
    return reply.result()


def _chosen(scripts: list[doors.Address], named: list[str], name: str | None, place: str) -> doors.Address | str:
    known: dict[str, doors.Address | str] = {one.name: one for one in scripts} | dict(zip(named, named, strict=True))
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
    )
