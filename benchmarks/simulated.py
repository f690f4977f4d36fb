"""Many workers in one process: `python -m benchmarks.simulated ADDRESS COUNT`, with the cookie on standard input.

Each joins over TLS, beats and answers as a real worker does. None runs anything: every call gives ANSWER at once, and
each item of a batch, which is a number of seconds, gives it after those.
"""

import asyncio
import pickle
import resource
import sys

from workers.net.addresses import parse_address
from workers.net.resumable import ResumableLink
from workers.protocol import messages
from workers.protocol.codec import Decoder, Encoder, pack
from workers.protocol.frames import CALLS, CONTROL
from workers.protocol.handshake import WorkerIdentity
from workers.protocol.needs import HostShare
from workers.protocol.views import Sample
from workers.worker.connecting import join

ANSWER = 0
_PAYLOAD = pickle.dumps(ANSWER)
_INTRODUCTION = pack((0, HostShare()))
_HOSTS = 160
_JOINING_AT_ONCE = 50


class SimulatedWorker:
    def __init__(self, link):
        self._link, self._free_at = link, 0.0
        self._encoder, self._decoder = Encoder(None), Decoder(None)
        link.receive_with(self._receive)

    def _receive(self, data):
        for lane, batch in self._decoder.feed(data):
            if lane == CALLS:
                for ticket, _, _, arguments, flags, *_ in batch:  # a frame each, as a runner sends them
                    if flags & messages.BATCH:
                        self._run(ticket, pickle.loads(arguments)[0][2])
                        continue
                    payload = _PAYLOAD if ticket > 1 else _INTRODUCTION
                    self._send(CALLS, (ticket, messages.PLAIN, payload, 1e-5, 0))
            elif lane == CONTROL:
                for kind, *details in batch:
                    if kind == messages.WELCOME:
                        self._beat(details[0])
                    elif kind == messages.LEAVE:
                        self._link.close()

    def _run(self, ticket, items):
        """After the batches that it has already."""
        loop, seconds = asyncio.get_running_loop(), sum(items)
        self._free_at = max(self._free_at, loop.time()) + seconds
        payload = pickle.dumps((len(items), [ANSWER] * len(items), [], "", None, []))
        loop.call_at(self._free_at, self._send, CALLS, (ticket, messages.VALUE, payload, seconds, 0))

    def _send(self, lane, message):
        self._link.send(self._encoder.encode(lane, [message]))

    def _beat(self, interval):
        self._send(CONTROL, (messages.SAMPLE, Sample()))
        asyncio.get_running_loop().call_later(interval, self._beat, interval)


async def simulate(address, cookie, count):
    turn = asyncio.Semaphore(_JOINING_AT_ONCE)

    async def live(host):
        async with turn:
            joined = await join(parse_address(address), cookie, WorkerIdentity(host, "none", None, None, 1), None)
        SimulatedWorker(link := ResumableLink(joined.link))
        await link.closed

    await asyncio.gather(*(live(f"simulated-{number % _HOSTS}") for number in range(count)))


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(simulate(sys.argv[1], sys.stdin.readline().strip(), int(sys.argv[2])))
