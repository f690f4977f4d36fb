"""The needs of a map's items: finding them, and refusing those that cannot be met before anything runs."""

from collections.abc import Callable, Sequence
from typing import Any

from workers.client.base import Client
from workers.client.packing import name_of
from workers.errors import WorkersError
from workers.observe.text import name_the_item
from workers.protocol import requests
from workers.protocol.calls import DRIVER_ID, Target
from workers.protocol.needs import Need
from workers.worker.batches import MapSpec

NeedOf = Callable[[Sequence[Any]], Need]


def of_item(need_of: NeedOf, spec: MapSpec, index: int, item: Any) -> Need:
    args = item if spec.star else (item,)
    try:
        return need_of(args)
    except Exception as error:
        name_the_item(error, name_of(spec.f), index, args)
        raise


def of_all(
    client: Client, target: Target, need_of: NeedOf, spec: MapSpec, items: Sequence[Any], wanted: Sequence[int]
) -> dict[int, Need]:
    """The needs of the items at the `wanted` positions. Raises WorkersError, or what the user's function does."""
    known: dict[Need, Need] = {}
    needs = {index: known.setdefault(need := of_item(need_of, spec, index, items[index]), need) for index in wanted}
    first = {need.shape: index for index, need in reversed(needs.items())}
    if first and client.has_had_workers and target != DRIVER_ID:
        answers = zip(first.values(), client.ask(requests.CheckNeeds(target, list(first))), strict=True)
        for index, why in sorted(pair for pair in answers if pair[1]):
            error = WorkersError(f"No worker can run item {index}, so nothing has been run. {why}")
            name_the_item(error, name_of(spec.f), index, items[index] if spec.star else (items[index],))
            raise error
    return needs
