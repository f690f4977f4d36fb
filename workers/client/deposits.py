"""Leaving snapshots with a named cluster, for the work that goes on when the script has gone."""

import os
import sys
from collections.abc import Iterator

from workers.client.base import Client
from workers.protocol import requests
from workers.state.manifest import Part


def deposit(client: Client, snapshot: Part) -> None:
    """Only the parts that the cluster lacks are sent."""
    parts = {part.number: part for part in snapshot.with_all_it_needs()}
    needs = [(number, [one.number for one in part.refers_to]) for number, part in parts.items()]
    if missing := client.ask(requests.Deposit(needs, [])):
        client.ask(requests.Deposit(needs, [(number, parts[number].payload) for number in missing]))


def project_names() -> Iterator[str]:
    """Of all the project's modules. A worker may import one at night that the script never has."""
    from workers.shipping.snapshot import project_files

    try:
        files = project_files().packages
    except ValueError:  # too much to send. The script's own imports are, and any other fails by name
        return
    script = os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")
    for path in (path for path, origin in files.items() if origin != script):
        *packages, file = path.split("/")
        steps = packages if file == "__init__.py" else [*packages, file.partition(".")[0]]
        yield from (".".join(steps[: count + 1]) for count in range(len(steps)))
