"""What the workers are executing, and what the run has used."""

import os
from collections.abc import Iterable

from workers.api.roster import flatten_ids
from workers.client.base import current
from workers.protocol import requests


class Text(str):
    """Shows as itself at a prompt and in a notebook."""

    __repr__ = str.__str__


def worker_stacks(*ids: int | Iterable[int]) -> str:
    """What these workers, or all, are executing, and for how long. Equal stacks are merged.

    It answers within two seconds, also while a call holds the GIL, and disturbs no call.

    Raises:
        ValueError: there never was such a worker.
    """
    from workers.observe import stacks
    from workers.protocol.views import Stack

    chosen = flatten_ids(ids)
    found = current().ask(requests.ShowStacks(chosen)) if chosen or not ids else []
    return Text(stacks.full([Stack.of(stack) for stack in found]))


def report(path: str | os.PathLike[str] | None = None) -> str:
    """What the run has used so far, where the rest of the allocation went, and what to ask for next time.

    It returns the text, for you to print. As a method it also works once the cluster is closed.

    Args:
        path: also write it there, as one self-contained HTML file with a timeline for each worker.

    Raises:
        OSError: the file cannot be written.
    """
    from workers.observe.usage import text
    from workers.protocol.usage import Usage

    client = current()
    usage = Usage.of(getattr(client, "last_usage", None) or client.ask(requests.ShowUsage()))
    if path is not None:
        from workers.observe.usage import page

        html = page.render(usage)
        with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
            file.write(html)
    return Text(text.render(usage))
