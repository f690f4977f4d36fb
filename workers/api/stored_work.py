"""What a stored map needs to know of its cluster: how the workers were set up, and which files they see."""

import functools
from collections.abc import Callable
from typing import Any

from workers.api.batch import MapSpec
from workers.api.calls import submit
from workers.client.base import Client
from workers.protocol.calls import Target
from workers.protocol.parcel import private_copy
from workers.serialize import pickling
from workers.store import files
from workers.store.evidence import Fact
from workers.store.reuse import CheckFiles, Work
from workers.store.uses import Surroundings


def work_of(client: Client, spec: MapSpec, key: Callable[..., Any] | None = None) -> Work:
    if key is not None and not callable(key):
        raise TypeError(f"key takes a function of an item's arguments, not {key!r}")
    set_up, variables, included = client.surroundings()
    around = Surroundings([pickling.loads(private_copy(one)) for one in set_up], variables, included)
    return Work(spec.f, around, star=spec.star, seed=spec.seed, key=key)


def file_checker(client: Client, target: Target) -> CheckFiles:
    return functools.partial(_check_files, client, target)


def _check_files(client: Client, target: Target, facts: list[Fact]) -> list[bytes | None]:
    """Here where that is possible, since the workers may be busy or still in the queue."""
    unseen = (
        [fact for fact in facts if not fact.folder == files.folder_of(fact.name) != 0] if client.has_had_workers else []
    )
    found: dict[Fact, bytes | None] = {}
    if unseen:
        call = submit(client, target, files.changes, (list(map(tuple, unseen)),), {})
        found.update(zip(unseen, call.result(), strict=True))
    seen = [fact for fact in facts if fact not in found]
    found.update(zip(seen, files.changes(seen), strict=True))
    return [found[fact] for fact in facts]
