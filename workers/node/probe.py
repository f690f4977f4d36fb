"""What a supervisor can say of its worker, whatever the runner does."""

import time

from workers.execution import board
from workers.node import stacks
from workers.node.system import gauges, process


def sample(cells: board.Cells, runner: process.RunnerProcess, moved_at: float, cpus: int) -> tuple[object, ...]:
    """The fields of `workers.protocol.views.Sample`. `moved_at` is when the runner was first seen at this item."""
    item, ends_at = int(cells[board.ITEM]), cells[board.ENDS_AT]
    began = max(cells[board.BEGAN_AT], moved_at if item else 0.0)
    time_left = max(0.0, ends_at - time.time()) if ends_at else None
    position = int(cells[board.STARTED]), item, time.monotonic() - began
    return *position, *gauges.usage(runner), cpus, gauges.age(), time_left


def stack(shared: process.SharedBoard, runner: process.RunnerProcess) -> list[stacks.Frame]:
    return stacks.in_dump(gauges.dump(shared, runner.pid))


def whereabouts(frames: list[stacks.Frame]) -> str:
    """For the end of a sentence."""
    places = [f"{file}:{line} in {function}" for file, line, function in frames[:4]]
    return f" at {', called from '.join(places)}" if places else ""
