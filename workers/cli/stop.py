"""End a named cluster, with its workers and jobs, whether or not its coordinator lives. Its results stay on disk."""

import argparse
import contextlib
import sys

from workers import cluster_folder
from workers.cli import reaching


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--remove", action="store_true", help="also delete its results")
    reaching.add_site_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    try:
        name = cluster_folder.checked_name(arguments.name)
    except ValueError as error:
        arguments.parser.error(str(error))
    with contextlib.closing(reaching.open_site(arguments)) as site:
        failures = site.call("stop", name, arguments.remove)
    for command in failures:
        print(f"workers stop: a job may be left, since this failed: {command}", file=sys.stderr)
    print(
        f"The cluster {name!r} has ended"
        + (", and its results are deleted." if arguments.remove and not failures else ".")
    )
    return int(bool(failures))
