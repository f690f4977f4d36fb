"""Show what would be submitted for a queue, with stand-ins for the driver's address and the secret."""

import argparse

from managers.batch import BatchManager
from workers.cli import targets


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("queue", metavar="QUEUE", nargs="?", help="a queue, or a manager such as slurm")
    parser.add_argument("-n", type=int, help="how many workers")
    targets.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    manager = targets.build(targets.resolve(arguments.queue, arguments.config), arguments.options, arguments.n)
    if not isinstance(manager, BatchManager):
        raise ValueError(f"{type(manager).__name__} submits no script.")
    print(manager.script().rstrip("\n"))
    return 0
