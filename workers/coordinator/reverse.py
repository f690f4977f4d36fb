"""The reverse direction: dialling workers that could not reach the driver, and said so in their output."""

import asyncio

from managers.launch import ManagerError
from workers.coordinator.admission import Gate, Route
from workers.coordinator.core.allocations import Job
from workers.coordinator.loop import IoLoop
from workers.net.addresses import Endpoint, describe_failure, find_announcements, parse_address

_DIAL_SECONDS = 4.0
_RETRY_SECONDS = 3.0
_HEAD_START = 0.3


def dial_announced(job: Job, io: IoLoop, gate: Gate) -> None:
    for address in find_announcements(job.output) - job.dials.keys():
        job.dials[address] = {}
        io.spawn(_keep_dialling(job, address, io, gate))


async def _keep_dialling(job: Job, address: str, io: IoLoop, gate: Gate) -> None:
    outcomes = job.dials[address]
    joined = asyncio.Event()

    async def attempt(endpoint: Endpoint, delay: float) -> None:
        await asyncio.sleep(delay)
        if joined.is_set():
            return
        outcomes.setdefault(str(endpoint), "no answer")
        try:
            sock = await io.blocking(job.launch.dial, *endpoint, _DIAL_SECONDS)
            failure = await gate.take(sock, Route("reverse", str(endpoint)))
        except (OSError, ManagerError) as error:
            failure = describe_failure(error)
        if failure is None:
            joined.set()
        else:
            outcomes[str(endpoint)] = failure

    while job.awaited and not joined.is_set():
        endpoints = enumerate(parse_address(address))
        await asyncio.gather(*(attempt(endpoint, index * _HEAD_START) for index, endpoint in endpoints))
        if not joined.is_set():
            await asyncio.sleep(_RETRY_SECONDS)
    if joined.is_set():
        outcomes.clear()
