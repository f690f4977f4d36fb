"""No item starts on a worker that will reach its time limit first, if another can be had that will not."""

from collections.abc import Callable, Mapping

from workers.coordinator.core.groups import Group
from workers.coordinator.core.outside import Outside
from workers.coordinator.core.placement import Placement
from workers.coordinator.core.queues import WorkerQueue
from workers.protocol.calls import Call

_MARGIN, _SECONDS_TO_SPARE = 1.1, 0.5
"""The factor and the seconds added to an item's expected time. It may be slower, and its result must get out."""
_MAPS_REMEMBERED = 256


class Deadlines:
    def __init__(self, outside: Outside, groups: Mapping[str, Group], placement: Placement) -> None:
        self._outside, self._groups, self._placement = outside, groups, placement
        self._longest: dict[int, float] = {}
        """The longest time of each map's items so far. Negative once one has saved a checkpoint."""
        self.replace: Callable[[int], None] = lambda worker: None
        """Have this worker make way for a successor."""

    def note_time(self, call: Call, seconds: float) -> None:
        """Record how long the items of a finished batch took."""
        if call.spec.items and (longest := self._longest.get(call.spec.items[0], 0.0)) >= 0:
            self._longest[call.spec.items[0]] = max(longest, seconds / max(call.spec.size, 1))
            if len(self._longest) > _MAPS_REMEMBERED:
                del self._longest[next(iter(self._longest))]

    def note_checkpoint(self, call: Call) -> None:
        if call.spec.items:
            self._longest[call.spec.items[0]] = -1

    def allows(self, worker: WorkerQueue, call: Call) -> bool:
        spec = call.spec
        seen = self._longest.get(spec.items[0], 0.0) if spec.items else 0.0
        seconds = (spec.needs and spec.needs.seconds) or (seen and _MARGIN * seen + _SECONDS_TO_SPARE)
        if seen < 0 or not seconds or spec.checkpoint is not None or type(spec.target) is int:
            return True
        if worker.share.ends_at >= (end := self._outside.now() + seconds):
            return True
        renewed = [
            group.name for group in self._groups.values() if group.serves(spec.target) and group.can_renew(seconds)
        ]
        if worker.group in renewed and not worker.sent:
            self._outside.later(0, lambda: self._make_way(worker))
        return not renewed and all(one.share.ends_at < end for one in self._placement.members(spec.target))

    def _make_way(self, worker: WorkerQueue) -> None:
        """Replace the worker if it is idle, as it would only stay so until its warning."""
        if worker.id in self._placement.idle:
            self.replace(worker.id)
