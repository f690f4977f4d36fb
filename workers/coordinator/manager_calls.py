"""The world as the core asks for it: a clock, the driver, and managers, whose methods block and so run on helpers."""

import asyncio
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from managers.base import ClusterManager
from managers.launch import Ending, Launch, ManagerError, Request, State, Status
from workers.coordinator import bootstrap, descriptors
from workers.coordinator.admission import Admission, Arrival, HowConnected, Pass
from workers.coordinator.core.allocations import Allocation, Order
from workers.coordinator.core.groups import Group
from workers.coordinator.core.outside import Timer
from workers.coordinator.head_start import head_starts
from workers.coordinator.loop import Changes, IoLoop
from workers.coordinator.peers import Peer
from workers.net.addresses import Endpoint, describe_failure, find_announcements, parse_address
from workers.protocol import requests
from workers.threads import why_no_helper

_INQUIRY_SECONDS = 2.5
"""How long a scheduler gets to say why a worker vanished, before its calls are failed anyway."""
_LOOKS_AFTER_A_RESTART = (5.0, 20.0, 60.0)
"""Seconds after a restart at which to look at the job again. The scheduler may be away at first."""
_DIAL_SECONDS, _REDIAL_SECONDS, _HEAD_START = 4.0, 3.0, 0.3


class ManagerCalls:
    def __init__(
        self,
        io: IoLoop,
        admission: Admission,
        driver: Peer,
        log_dir: str | None,
        lease: float,
        lasting: bool,
        welcome: Callable[[Order, Arrival], None],
    ) -> None:
        self._welcome, self.lease, self._lasting = welcome, lease, lasting
        self._io, self._admission, self._driver, self._log_dir = io, admission, driver, log_dir
        self.changes = Changes()
        self._passes: dict[Order, Pass] = {}
        self.now: Callable[[], float] = time.monotonic
        self.changed: Callable[[], None] = self.changes.announce
        self.announce: Callable[[requests.Request], None] = driver.tell

    def later(self, seconds: float, action: Callable[[], object]) -> Timer:
        return self._io.loop.call_later(seconds, action) if seconds else self._io.loop.call_soon(action)

    def submit(self, group: Group, order: Order, then: Callable[[Sequence[Launch], Exception | None], None]) -> None:
        def welcome(arrival: Arrival) -> None:  # a worker may be quicker than its own submission
            submitting.add_done_callback(lambda _: self._welcome(order, arrival))

        async def submit() -> None:
            launches: Sequence[Launch] = ()
            try:
                manager = group.manager
                if why := why_no_helper():
                    raise ManagerError(why)
                if manager.include and (
                    wrong := await self._driver.ask(requests.CheckIncludes(group.name, manager.include))
                ):
                    raise ManagerError(wrong)
                launching = self._io.blocking(self._launch, group, order)
                if not manager.loopback:
                    self._admission.prepare_tls()
                launches = await launching
                order.script = await self._driver.ask(requests.DescribeScript(group.name))
            except Exception as error:
                then(launches, error)
            else:
                then(launches, None)

        ahead = head_starts.get(id(group.manager))
        order.name, order.cookie = f"workers-{os.urandom(6).hex()}", ahead.cookie if ahead else bootstrap.new_cookie()
        self.admit(group, order, welcome)
        submitting = self._io.spawn(submit())

    def admit(self, group: Group, order: Order, welcome: Callable[[Arrival], None] | None = None) -> None:
        refused, welcome = (
            functools.partial(setattr, order, "refusal"),
            welcome or functools.partial(self._welcome, order),
        )
        self._passes[order] = Pass(order.cookie, group.manager.loopback, welcome, refused)
        self._admission.expect(self._passes[order])

    def rejoin(self, manager: ClusterManager, order: Order, memos: Sequence[Any]) -> Sequence[Launch]:
        """Have the manager find an earlier coordinator's launches again. Blocks, and raises ManagerError."""
        request = Request(order.name, (), "", str, self._accept, lease=self.lease, lasting=True, notify=self._notify)
        with self._driver.launching(order):
            return manager.rejoin(request, memos)

    def stop_admitting(self, order: Order) -> None:
        self._admission.revoke(self._passes.pop(order))

    def look_at(self, allocations: Sequence[Allocation], then: Callable[[list[tuple[Status, str]]], None]) -> None:
        looks = self._io.blocking(lambda: [_look(allocation.launch) for allocation in allocations])
        looks.add_done_callback(lambda done: done.cancelled() or then(done.result()))  # type: ignore[func-returns-value]

    def note_start(self, allocation: Allocation) -> None:
        """Lets the manager see this run of the job.

        After a requeue the scheduler no longer says where it ran. And a requeue that is first noticed when the next run
        ends would be taken for the cause of that.
        """

        def look() -> None:
            if allocation.is_held:
                self._io.blocking(_look, allocation.launch, True)

        look()
        for delay in _LOOKS_AFTER_A_RESTART if allocation.was_restarted else ():
            self.later(delay, look)

    def inquire(self, allocation: Allocation, is_known: Callable[[Status], bool], then: Callable[[], None]) -> None:
        async def inquire() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INQUIRY_SECONDS):
                    allocation.status, allocation.output = await self._io.blocking(_look, allocation.launch, True)
                    while not is_known(allocation.status):
                        await asyncio.sleep(0.2)
                        allocation.status, allocation.output = await self._io.blocking(_look, allocation.launch)
            then()

        self._io.spawn(inquire())

    def cancel(self, allocation: Allocation, then: Callable[[], None]) -> None:
        async def cancel() -> None:
            try:
                await self._io.blocking(allocation.launch.cancel)
            except Exception as error:
                self.announce(requests.Notice(f"could not cancel {allocation.launch.job_id}: {error}"))
            then()

        self._io.spawn(cancel())

    def dial_back(self, allocation: Allocation) -> None:
        for address in find_announcements(allocation.output) - allocation.dials.keys():
            allocation.dials[address] = {}
            self._io.spawn(self._keep_dialling(allocation, address))

    def _launch(self, group: Group, order: Order) -> Sequence[Launch]:
        with self._driver.launching(order):
            if group.manager.packages is None:
                return self._launch_with(group.manager, group, order, order.cookie)
            from managers.environments import ready  # it would slow the start of every script

            with ready(group.manager, self._notify, lambda: not group.closed) as manager:
                return self._launch_with(manager, group, order, order.cookie)

    def _launch_with(self, manager: ClusterManager, group: Group, order: Order, cookie: str) -> Sequence[Launch]:
        if shortage := descriptors.make_room(order.assumed):
            raise ManagerError(shortage)
        if ahead := head_starts.pop(id(manager), None):
            self._admission.serve(ahead.port, secure=False)
            return ahead.launches
        request = Request(
            name=order.name,
            args=bootstrap.ARGS,
            secret=cookie if manager.open_ended else bootstrap.secret(manager, cookie, group.connect_timeout),
            listen=lambda: self._admission.address(loopback=manager.loopback),
            accept=self._accept,
            count=order.count,
            elastic=order.elastic,
            log_dir=self._log_dir,
            lease=self.lease,
            lasting=self._lasting,
            notify=self._notify,
            is_wanted=lambda: not group.closed,
        )
        if not (launches := manager.launch(request)):
            raise ManagerError("it launched nothing.")
        return launches

    def _notify(self, text: str) -> None:
        self._io.soon(self.announce, requests.Notice(text))

    def _accept(self, sock: socket.socket) -> None:
        if not self._io.soon(self._admission.take, sock, HowConnected("relay")):
            sock.close()

    async def _keep_dialling(self, allocation: Allocation, address: str) -> None:
        outcomes, joined = allocation.dials[address], asyncio.Event()

        async def attempt(endpoint: Endpoint, delay: float) -> None:
            await asyncio.sleep(delay)
            if joined.is_set():
                return
            outcomes.setdefault(str(endpoint), "no answer")
            try:
                sock = await self._io.blocking(allocation.launch.dial, *endpoint, _DIAL_SECONDS)
                failure = await self._admission.take(sock, HowConnected("reverse", str(endpoint)))
            except (OSError, ManagerError) as error:
                failure = describe_failure(error)
            if failure is None:
                joined.set()
            else:
                outcomes[str(endpoint)] = failure

        while allocation.awaited and not joined.is_set():
            endpoints = enumerate(parse_address(address))
            await asyncio.gather(*(attempt(endpoint, index * _HEAD_START) for index, endpoint in endpoints))
            if not joined.is_set():
                await asyncio.sleep(_REDIAL_SECONDS)
        if joined.is_set():
            outcomes.clear()


def _look(launch: Launch, expecting_change: bool = False) -> tuple[Status, str]:
    """The launch's status and output. Never raises, whatever the manager does."""
    try:
        if expecting_change:
            launch.expect_change()
        status = launch.status()
        return status, "" if status.state is State.QUEUED else launch.output()
    except Exception as error:
        return Status(State.ENDED, f"its manager failed: {error!r}", Ending.EXITED), ""
