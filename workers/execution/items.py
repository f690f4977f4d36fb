"""Some items of a map, the call that runs them, and what is known of an item that has had trouble."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from workers.execution.policy import Attempts
from workers.observe.tail import Tail
from workers.protocol.calls import Call, CallSpec
from workers.protocol.parcel import Payload

LARGER_GROUP = "_larger_group"
_numbers = itertools.count()


def outgrown(loss: Exception, larger_group: str | None) -> Exception:
    """Marks the loss of a batch with the group, if there is one, whose workers have more memory for its item."""
    if larger_group is not None:
        vars(loss)[LARGER_GROUP] = larger_group
    return loss


class Span(NamedTuple):
    """Some items, with their positions in the map."""

    indices: Sequence[int]
    items: Sequence[Any]

    def part(self, start: int, stop: int | None = None) -> "Span":
        return Span(self.indices[start:stop], self.items[start:stop])


class History(Attempts):
    """Of an item that has had trouble. It runs by itself from then on."""

    failures = 0
    checkpoint: Payload | None = None
    larger_group: str | None = None
    """Where it runs since it ran out of memory."""


class Batch(Call):
    worker: int | None = None
    checkpoint_item = 0

    def __init__(self, spec: CallSpec, span: Span) -> None:
        self.spec, self.span, self.number = spec, span, next(_numbers)
        self.output: Tail | None = None

    def starting(self, worker: int) -> bool:
        self.worker = worker
        return True

    def logs(self, copied: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
        """What each item has printed, by its index. For a lone one, that includes what compiled code wrote."""
        if self.output and self.spec.size == 1:
            return [(index, self.output.text()) for index in self.span.indices]
        return [(self.span.indices[at], text) for at, text in copied if at < len(self.span.indices)]

    def printed(self, data: bytes) -> None:
        self.output = self.output or Tail()
        self.output.append(data if self.spec.size == 1 else b"")

    def returned(self) -> None:
        self.worker = None

    def saved(self, item: int, checkpoint: Payload) -> None:
        self.checkpoint_item = item
        super().saved(item, checkpoint)
