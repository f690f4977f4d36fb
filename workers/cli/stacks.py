"""Show what each worker of a running cluster is executing, and for how long. Equal stacks are merged."""

import argparse
import contextlib

from workers.cli import reaching
from workers.observe import stacks
from workers.protocol import requests
from workers.protocol.views import Stack


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reaching.add_cluster_arguments(parser)
    parser.add_argument("-w", "--worker", type=int, action="append", default=[], metavar="ID", help="only this one")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(reaching.reach(arguments)) as cluster:
        found = reaching.ask(cluster, requests.ShowStacks(arguments.worker))
    print(stacks.full_stacks([Stack.of(stack) for stack in found]))
    return 0
