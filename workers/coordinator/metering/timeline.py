"""What each worker did when, in bounded memory: the longer the run, the coarser the bars."""

from collections import deque

from workers.protocol.usage import Bar, Lane

_MOST_BARS = 20_000
_BARS_FOR_EACH_WORKER = 4
_FORMER_WORKERS = 2000
_FIRST_GRAIN = 0.1


class Timeline:
    def __init__(self) -> None:
        self._bars: dict[int, list[Bar]] = {}
        self._former: deque[Lane] = deque()
        self._count = 0
        self._grain = 0.0
        """Neighbours that together span no more seconds than this become one bar."""

    def add(self, worker: int, bar: Bar) -> None:
        self._count += self._append(self._bars.setdefault(worker, []), bar)
        if self._count > (limit := _MOST_BARS + _BARS_FOR_EACH_WORKER * len(self._bars)):
            while self._count > limit // 2:
                self._coarsen()

    def retire(self, lane: Lane) -> None:
        self._former.append(lane)
        if len(self._former) > _FORMER_WORKERS:
            self._count -= len(self._bars.pop(self._former.popleft().worker, ()))

    def lanes(self, present: list[Lane]) -> list[Lane]:
        """The bars that the present lanes bring are those of the calls that still run."""
        lanes = (
            lane._replace(bars=[*self._bars.get(lane.worker, ()), *lane.bars]) for lane in (*self._former, *present)
        )
        return sorted(lanes)

    def _append(self, bars: list[Bar], bar: Bar) -> bool:
        """Whether there is one more."""
        if not bars or bar.end - bars[-1].start > self._grain:
            bars.append(bar)
            return True
        last = bars[-1]
        name = last.name if last.seconds >= bar.seconds else bar.name
        bars[-1] = Bar(
            last.start, bar.end, name, last.runs + bar.runs, last.seconds + bar.seconds, bar.error or last.error
        )
        return False

    def _coarsen(self) -> None:
        self._grain, self._count = 2 * self._grain or _FIRST_GRAIN, 0
        for worker, bars in self._bars.items():
            self._bars[worker] = fewer = list[Bar]()
            self._count += sum(self._append(fewer, bar) for bar in bars)
