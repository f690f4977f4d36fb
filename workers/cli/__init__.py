"""The `workers` command.

Each verb is the module of that name here, with `add_arguments(parser)` and `run(arguments)`, which returns the exit
status. Only the chosen verb is imported, so `workers start` needs no more than a worker does.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from workers.errors import WorkersError
from workers.version import VERSION

_VERBS = {
    "start": "become a worker of the driver at an address",
    "map": "run a command for each of many values",
    "queues": "list the site's queues",
    "script": "show what a queue would be sent",
    "status": "list your hpc-workers jobs on all clusters",
    "cancel": "cancel some of those jobs",
    "jobs": "list and manage the detached jobs in a folder",
    "clusters": "list your named clusters",
    "stop": "end a named cluster",
    "top": "watch a running cluster",
    "stacks": "show what each of its workers is executing",
    "doctor": "start one real worker, and report each step",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0 for success, 1 for a failure, and 2 for a command line that makes no sense."""
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `workers status | head`; the interpreter flushes once more when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except _expected_errors() as error:
        print(f"workers {arguments.verb}: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return status


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _parser(chosen=words[0] if words else None)
    if words[:1] == ["map"]:  # its values may look like options
        mapped: argparse.Namespace = import_module("workers.cli.map").parse(parser.get_default("chosen"), words[1:])
        return mapped
    arguments, rest = parser.parse_known_args(words)
    if rest:  # argparse takes no more optional positionals once it has met a flag, as in `jobs FOLDER logs -f NAME`
        arguments = arguments.parser.parse_intermixed_args(words[1:], argparse.Namespace(verb=arguments.verb))
    return arguments


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workers", description="Start, inspect and check hpc-workers.")
    parser.add_argument("--version", action="version", version=f"hpc-workers {VERSION}")
    verbs = parser.add_subparsers(dest="verb", metavar="COMMAND", required=True)
    for verb, summary in _VERBS.items():
        # No abbreviations: each would be a promise, and `--a` must never come to mean `--all`.
        subparser = verbs.add_parser(verb, help=summary, allow_abbrev=False)
        subparser.set_defaults(parser=subparser)
        if verb == chosen:
            module = import_module(f"workers.cli.{verb}")
            subparser.description, subparser.formatter_class = module.__doc__, argparse.RawDescriptionHelpFormatter
            subparser.set_defaults(run=module.run)
            module.add_arguments(subparser)
            parser.set_defaults(chosen=subparser)
    return parser


def _expected_errors() -> tuple[type[Exception], ...]:
    """The errors whose text is written for the user. Any other is a bug, and keeps its traceback."""
    launch = sys.modules.get("managers.launch")
    return (WorkersError, ValueError, OSError, *([launch.ManagerError] if launch else []))
