"""Where a call may run: on one worker, on one of a pool, or on any."""

import enum
import operator
from collections.abc import Iterable, Sequence

from workers.api.needs import Needs, plain_need
from workers.client.base import Client, current
from workers.errors import WorkersError
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Target
from workers.protocol.needs import Need


class _Any(enum.Enum):
    ANY = "ANY"

    def __repr__(self) -> str:
        return "ANY"


ANY = _Any.ANY
"""The `where` that stands for whichever worker is free first."""
Where = int | Sequence[int] | _Any


class Pool:
    """What calls need of a `WorkerPool`."""

    _client: Client
    _target: Target


def checked_members(client: Client, ids: Iterable[int]) -> frozenset[int]:
    members = frozenset(map(operator.index, ids))
    if not members or DRIVER_ID in members:
        raise ValueError("A pool needs at least one worker's id, and cannot hold the driver's.")
    for stranger in members.difference(client.ask(requests.Members(members))):
        client.ask(requests.Describe(stranger))  # raises unless it is a worker that has gone
    return members


def resolve_call(where: "Where | Needs") -> tuple[Client, Target, Need | None]:
    if type(where) is int or not isinstance(where, Needs):
        return *resolve(where), None
    refuse_needs_in_a_call(client := current())
    return client, None, plain_need(where)


def refuse_needs_in_a_call(client: Client) -> None:
    if client.my_id != DRIVER_ID or client.serving() is not None:
        raise WorkersError("A worker's call cannot ask for Needs, which might wait for that very worker.")


def resolve(where: Where | None) -> tuple[Client, Target]:
    if type(where) is int:
        return current(), where
    if where is ANY or where is None:
        return current(), None
    if isinstance(where, Pool):
        return where._client, where._target
    if isinstance(where, list | tuple | set | frozenset | range):
        return (client := current()), checked_members(client, where)
    if isinstance(where, bool) or not hasattr(where, "__index__"):
        raise TypeError(f"`where` is a worker's id, a pool or ANY, not {where!r}. It goes after the function.")
    return current(), operator.index(where)  # type: ignore[arg-type]
