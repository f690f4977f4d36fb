"""Calls that workers make: which run inline in their caller, and who is to blame when such a one crashes.

An inline item that crashes kills the runner of the outer item too. That one is not blamed. It runs again, now with one
inner item at a time, so that the next crash shows which it is. From then on that item fails without being run.
"""

from collections.abc import Collection

from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.errors import WorkerLost
from workers.protocol import messages
from workers.protocol.calls import Call, CallSpec, Fault

_MAPS_REMEMBERED = 256
_Path = tuple[str, ...]
"""The labels of an outer item, and of those that run inside it."""


class Nesting:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._crashes: dict[int, dict[_Path, str]] = {}
        """The texts of inner items' crashes, by the key of the outer map and then by path."""

    def runs_inline(
        self, caller: WorkerQueue, spec: CallSpec, its_calls: Collection[Call], waiting: Collection[int]
    ) -> bool:
        """Whether the caller runs the call: if it waited for a free worker of its own pool, it might wait for itself.

        A call for another pool always waits, as it may need what only those workers have, such as a GPU.
        """
        target, is_batch = spec.target, spec.flags & messages.BATCH
        if type(target) is int:
            return target == caller.id
        if not caller.is_set_up_with(target) or any(queue.serves(target) for queue in self._placement.idle.values()):
            return False
        if is_batch and any(
            queue is not caller and (queue.is_setting_up or (spec.alone and queue.id not in waiting))
            for queue in self._placement.members(target)
        ):
            return False
        # The caller's own earlier calls are worth waiting for: they cannot be waiting for it.
        elsewhere = any(call.sent_to is not None and call.sent_to.serves(target) for call in its_calls)
        return not elsewhere or (caller.serves(target) and not is_batch)

    def admit(self, caller: WorkerQueue, outer: Call | None, key: int, batch: Call) -> bool:
        """Whether the batch is to run inline in `outer`. If not, it has failed."""
        if outer and outer.spec.alone and (known := self._crashes.get(_map_of(outer))) is not None:
            if batch.spec.size > 1:
                batch.failed(WorkerLost("One of these items may have crashed."), Fault.SUSPECT, -1)
                return False
            if (text := known.get((*_path(caller, outer), batch.spec.label))) is not None:
                batch.failed(WorkerLost(text), Fault.CRASH, 0)
                return False
        caller.inline[key] = batch.spec.label
        return True

    def blames_inner_item(self, worker: WorkerQueue, outer: Call | None, text: str, fault: Fault) -> bool:
        if outer is None or not worker.inline or not (outer_map := _map_of(outer)):
            return False
        if fault is Fault.MAYBE_A_LEAK and not outer.spec.flags & messages.FRESH:
            return False  # the outer item is tried on a fresh runner first
        if outer.spec.alone and outer_map in self._crashes:
            self._crashes[outer_map][_path(worker, outer)] = text
        self._crashes[outer_map] = self._crashes.pop(outer_map, {})
        if len(self._crashes) > _MAPS_REMEMBERED:
            del self._crashes[next(iter(self._crashes))]
        return True


def _map_of(call: Call) -> int:
    """The key of the call's map, or 0 if the call is no batch."""
    return call.spec.items[0] if call.spec.items else 0


def _path(worker: WorkerQueue, outer: Call) -> _Path:
    return outer.spec.label, *worker.inline.values()
