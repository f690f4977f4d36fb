"""Become a worker of the driver at ADDRESS, until it lets go. The cookie is read from standard input."""

import argparse
import getpass
import sys

from workers.net.addresses import parse_address
from workers.worker.start import start_worker

_LONGEST_COOKIE = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", metavar="ADDRESS", help="the address of an ExternalManager: host:port,...")


def run(arguments: argparse.Namespace) -> int:
    try:
        parse_address(arguments.address)  # before anyone is asked for a cookie
    except ValueError as error:
        arguments.parser.error(str(error))
    cookie = _read_cookie()
    if not cookie.strip():
        raise ValueError("No cookie came on standard input. Send it there, as in `workers start ADDRESS < FILE`.")
    start_worker(arguments.address, cookie)
    return 0


def _read_cookie() -> str:
    if sys.stdin is None:
        return ""
    if not sys.stdin.isatty():
        return sys.stdin.buffer.readline(_LONGEST_COOKIE).decode(errors="replace")
    try:
        return getpass.getpass("Cookie: ")
    except EOFError:
        return ""
