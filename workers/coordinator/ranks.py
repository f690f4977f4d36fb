"""What the ranks of a gang ask of the coordinator."""

import asyncio
from typing import Any

from workers.coordinator.core.gang_run import Rank
from workers.coordinator.core.workers import Worker
from workers.protocol import requests


def answer(worker: Worker, request: requests.Meet | requests.RankRaised) -> asyncio.Future[Any] | None:
    rank = worker.queue.running
    assert isinstance(rank, Rank)
    if isinstance(request, requests.RankRaised):
        rank.run.raised(rank, request.outcome, request.error, lost_a_peer=request.lost_a_peer)
        return None
    met: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    rank.run.meet(rank, request.value, lambda values: None if met.done() else met.set_result(values))
    return met
