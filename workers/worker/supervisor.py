"""The supervisor: owns the link, passes frames to and from the runner, and replaces a runner that dies.

It runs no user code and unpickles nothing, so it answers for the worker whatever the runner does.
"""

import asyncio
import contextlib
import math
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workers.net.link import MOST_IN_TRANSIT, Link
from workers.protocol import messages
from workers.protocol.calls import Fault
from workers.protocol.codec import merged, pack, unpack
from workers.protocol.frames import CALLS, CONTROL, LANE_MASK, SERVICE, FrameReader, frame
from workers.worker import board, scratch, watchdog
from workers.worker.connecting import Rejoiner
from workers.worker.deaths import Deaths, Exit
from workers.worker.environment import Grant
from workers.worker.system import capture, family, process, signals
from workers.worker.watchdog import LiveWatchdog

# What a supervisor must be able to tell a new coordinator, should its own die.


class FailoverNotes:
    def __init__(self) -> None:
        self.warnings: list[tuple[Any, ...]] = []
        self.death: tuple[Any, ...] | None = None
        """The report of a runner's death, until a coordinator has answered it."""
        self.is_set_up = False
        self.is_abandoned = False
        """Whether the runner was killed because its coordinator died while setting it up."""
        self._last_started = 0

    def warned(self, *details: Any) -> tuple[Any, ...]:
        """Note a warning, and return the message to send."""
        self.warnings.append(message := (messages.DRAINING, *details))
        return message

    def died(self, epoch: int, ticket: int, *details: Any) -> tuple[Any, ...]:
        """Note a runner's death, and return the message to send.

        A successor must not take the calls of an earlier runner for unstarted.
        """
        self._last_started = max(self._last_started, ticket)
        self.is_set_up = self.is_abandoned = False
        self.death = messages.RUNNER_DIED, epoch, self._last_started, *details
        return self.death


# The supervisor

_TIDY_EXIT_SECONDS = 1.0
_CUT_SHORT = b"hpc-workers: its exit handlers did not finish in %d s, and were stopped\n"
_SECONDS_WITHOUT_A_DRIVER = 2
"""How long exit handlers may take when the driver was killed or would not wait."""
_KILL_SPREAD = 2.0
"""How long after the runner a scheduler may take to kill this process too."""
_UNWARNED_KILL_SPREAD = 0.5
"""`_KILL_SPREAD` for a kill with no warning, as when Slurm marks a node down. Shorter, as most hit only the runner."""
_GATHER_SECONDS, _FEW_RESULTS = 0.0003, 2048
"""How long results are left to gather while the runner works through calls that were sent ahead.

Waking this process and the driver for each would cost more than the calls do.
"""


class Supervisor:
    def __init__(
        self, grant: Grant, shared: process.SharedBoard, output: capture.Capture, runner: process.RunnerProcess
    ) -> None:
        self.runner = runner
        self._grant = grant
        self._board = shared
        self._cells = shared.cells
        self._cells[board.CPUS], self._cells[board.GPUS] = grant.cpus, (grant.gpus or 0) / grant.workers_per_gpu
        self._cells[board.MEMORY], self._cells[board.IS_SCHEDULED] = grant.memory or -grant.on_its_host, grant.scheduled
        self._capture = output
        self._waiter = ThreadPoolExecutor(1)
        self._frames = FrameReader()
        self._lanes: dict[int, Link] = {}
        self._lanes_open = True
        """Whether frames are passed on to the runner.

        False from a runner's death until the driver sends RESUME. Frames in between were for the dead runner.
        """
        self._stopped_since: float | None = None
        self._killed_as_frozen: str | None = None
        """What to say of a runner that was killed because it stayed stopped."""
        self._beat: asyncio.TimerHandle | None = None
        self._notes = FailoverNotes()
        self._deaths = Deaths(family.out_of_memory_kills, lambda: grant.memory or family.memory_limit())

    async def serve(self, rejoiner: Rejoiner) -> None:
        """Supervise the runner until the driver lets this worker go, or is gone."""
        self._rejoiner = rejoiner
        self._link = link = rejoiner.link
        self._loop = asyncio.get_running_loop()
        self._leaving = asyncio.Event()
        self._capture.deliver_to(self._cells, lambda *output: self._report(messages.OUTPUT, *output))
        self._watch_for_the_end()
        rejoining = asyncio.create_task(rejoiner.run())
        link.on_relief, link.on_successor = self._apply_backpressure, self._meet_successor
        link.closed.add_done_callback(lambda _: self._leaving.set())
        leaving: asyncio.Future[Any] = asyncio.ensure_future(self._leaving.wait())
        await self._attach()
        link.receive_with(self._from_driver)
        while True:
            await asyncio.wait([leaving, self._exit, self._watchdog.spent], return_when=asyncio.FIRST_COMPLETED)
            if self._watchdog.spent.done():
                await self._await_exit_handlers()
            elif not leaving.done():
                await self._wait_to_be_killed_too(leaving)
            if leaving.done() or not await self._replace_runner(self._exit.result()):
                break
        await self._leave()
        rejoining.cancel()
        await asyncio.wait([rejoining])

    def _report(self, *message: Any) -> None:
        self._link.write(frame(CONTROL, pack((message,))))
        if self._link.congested:
            self._apply_backpressure()

    # Passing frames on

    async def _attach(self) -> None:
        runner = self.runner
        self._watchdog = LiveWatchdog(self._board, runner, self._report)
        self._exit = self._loop.run_in_executor(self._waiter, runner.wait)
        self._forwarders = {runner.calls: self._forwarder(gathers=True), runner.service: self._forwarder(gathers=False)}
        for lane, sock in ((CALLS, runner.calls), (SERVICE, runner.service)):
            self._lanes[lane] = link = await Link.over(sock)
            link.on_relief = self._apply_backpressure
            link.receive_with(self._forwarders[sock])
        self._apply_backpressure()

    def _forwarder(self, *, gathers: bool) -> Callable[[memoryview], None]:
        frames = FrameReader()

        def from_runner(data: memoryview) -> None:
            # Forward only whole frames, so that ours can go between them, and a runner's death cuts none in half.
            if whole := frames.feed(data):
                self._link.write(merged(whole))
            if self._link.congested:
                self._apply_backpressure()
            if not self._watchdog.alert:
                self._watchdog.wake()
            if gathers and len(data) < _FEW_RESULTS and self._cells[board.OVERRUN_AT] and self._watchdog.busy:
                time.sleep(_GATHER_SECONDS)

        return from_runner

    def _from_driver(self, data: memoryview) -> None:
        for tag, body in self._frames.feed(data):
            if tag == CONTROL:
                for message in unpack(body):
                    self._handle_control(*message)
            elif self._lanes_open:
                piece = frame(tag, body)
                lane = self._lanes[tag & LANE_MASK]
                lane.write(piece)
                if tag < SERVICE:
                    self._watchdog.forwarded += len(piece)
                if lane.congested:
                    self._apply_backpressure()
        if not self._watchdog.alert:
            self._watchdog.wake()

    def _apply_backpressure(self) -> None:
        """Read from each side only as fast as the other takes it, so that nothing piles up here."""
        upwards = not self._link.congested
        for lane in self._lanes.values():
            lane.set_reading(upwards)
        self._capture.set_reading(upwards)
        self._link.set_reading(not any(lane.congested for lane in self._lanes.values()))

    def _handle_control(self, kind: int, *arguments: Any) -> None:
        if kind == messages.WELCOME:
            interval, liveness, lease = arguments
            self._rejoiner.set_terms(liveness, lease)
            self._heartbeat(interval, liveness)
        elif kind == messages.INTERRUPT and self._lanes_open:
            self._watchdog.interrupt(*arguments)
        elif kind == messages.RESUME:
            self._lanes_open, self._notes.death = True, None
        elif kind == messages.NAMED:
            self._rejoiner.folder = arguments[0]
        elif kind == messages.SET_UP and self._lanes_open:
            self._notes.is_set_up = arguments[0]
        elif kind == messages.PREEMPT:
            self._drain(arguments[1], grace=arguments[0])
        elif kind == messages.LEAVE:
            self._leaving.set()
        elif kind == messages.PROBE:
            self._send_sample()
        elif kind == messages.DUMP:
            self._report(messages.STACK, watchdog.runner_stack(self._board, self.runner))

    def _meet_successor(self, generation: int) -> None:
        """Report to a new coordinator. After ADOPTED it hears either a hand-back, or that it has a runner to set up."""
        notes, self._frames = self._notes, FrameReader()
        self._report(messages.ADOPTED, generation, self.runner.pid)
        for warning in notes.warnings:
            self._report(*warning)
        if notes.death is not None:
            self._report(*notes.death)
        elif self._lanes_open and notes.is_set_up:
            self._watchdog.take_back()
        elif self._lanes_open:
            notes.is_abandoned = True
            self._watchdog.retire()
            self.runner.kill()

    def _send_sample(self) -> None:
        fields = watchdog.sample(self._cells, self.runner, self._watchdog.moved_at, self._grant.cpus)
        self._report(messages.SAMPLE, (*fields, self._watchdog.peak_memory))

    def _heartbeat(self, interval: float, frozen_limit: float) -> None:
        if self._beat is not None:  # the terms may be given again
            self._beat.cancel()
        self._beat = self._loop.call_later(interval, self._heartbeat, interval, frozen_limit)
        if not self._link.congested and not self._link.is_broken:
            self._send_sample()
        now = time.monotonic()
        self._stopped_since = (self._stopped_since or now) if family.is_stopped(self.runner.pid) else None
        if self._stopped_since is not None and now - self._stopped_since >= frozen_limit:
            self._killed_as_frozen = f"was frozen (stopped by a signal) for {frozen_limit:g} s, and was killed"
            self.runner.kill()

    # Warnings and deadlines

    def _watch_for_the_end(self) -> None:
        grant = self._grant
        with contextlib.suppress(RuntimeError, ValueError):  # off the main thread there are no signals
            for number in signals.WARNINGS:
                self._loop.add_signal_handler(number, self._drain, f"it was sent {number.name}", grant.grace)
            for number in signals.FAREWELLS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                    self._loop.add_signal_handler(number, self._say_goodbye, f"it was sent {number.name}")
        if grant.deadline is not None:
            self._cells[board.ENDS_AT] = grant.deadline
            left = grant.deadline - time.time()
            self._loop.call_later(left - grant.warn_before, self._drain_for_deadline)
            if not grant.scheduled:
                self._loop.call_later(left, self._say_goodbye, "it reached its time limit")

    def _drain_for_deadline(self) -> None:
        self._report(*self._notes.warned("its job is reaching its time limit", True, False))
        self._warn_runner()

    def _drain(self, cause: str, grace: float) -> None:
        self._report(*self._notes.warned(cause, False, math.isinf(grace)))
        if math.isfinite(grace):
            self._cells[board.ENDS_AT] = min(self._cells[board.ENDS_AT] or math.inf, time.time() + grace)
            self._loop.call_later(grace, self._say_goodbye, cause)
        self._warn_runner()

    def _warn_runner(self) -> None:
        if not self._lanes_open:  # a hand-back now would report the dead runner's call as never started
            self._cells[board.WARNED] = 1
        elif not self._cells[board.WARNED]:
            self._watchdog.warn()

    def _say_goodbye(self, cause: str) -> None:
        self._forward_remaining_output()
        self._report(messages.GOODBYE, cause, False)
        self._leaving.set()

    # Endings

    async def _wait_to_be_killed_too(self, leaving: asyncio.Future[Any]) -> None:
        """Wait a moment after the runner was killed.

        That may be no crash: a scheduler kills a job's processes one by one.
        """
        if not self._exit.result().killed or self._watchdog.killed_for or self._killed_as_frozen:
            return
        if self._cells[board.WARNED]:
            self._watchdog.retire()
            await asyncio.wait([leaving], timeout=_KILL_SPREAD)
        elif self._grant.scheduled:
            time.sleep(_UNWARNED_KILL_SPREAD)  # blocks, as orders still come, and none is to meet a dead runner

    def _forward_remaining_output(self) -> None:
        self._capture.drain()
        for sock, forward in self._forwarders.items():
            left = MOST_IN_TRANSIT
            with contextlib.suppress(OSError):
                while left > 0 and (data := sock.recv(1 << 16)):
                    left -= len(data)
                    forward(memoryview(data))

    def _detach(self) -> None:
        self._lanes_open = False
        self._watchdog.retire()
        for lane in self._lanes.values():
            lane.abort()
        self._lanes = {}
        self._apply_backpressure()

    async def _replace_runner(self, ended: Exit) -> bool:
        cells = self._cells
        self.runner.kill()
        self._forward_remaining_output()
        self._detach()
        self.runner.close()
        cause = self._explain(ended)
        ticket, item = int(cells[board.STARTED]), int(cells[board.ITEM])
        if not ticket and not self._notes.is_abandoned:
            self._report(messages.GOODBYE, f"{cause} before it ran anything", True)
            return False
        fault = self._fault()
        for cell in range(board.EPOCH):
            cells[cell] = 0
        cells[board.SIGNAL_REASON] = 0
        cells[board.EPOCH] += 1
        self.runner = process.RunnerProcess(self._board, self._capture, "workers.worker.runner")
        await self._attach()
        self._report(*self._notes.died(int(cells[board.EPOCH]), ticket, item, fault, cause, ended.peak_memory))
        return True

    def _fault(self) -> Fault:
        cells = self._cells
        if cells[board.SPENT_AT] or self._notes.is_abandoned:
            return Fault.NOBODY
        if self._watchdog.killed_for == board.FOR_TIMEOUT:
            return Fault.TIMEOUT
        if not self._deaths.was_for_memory:
            return Fault.CRASH
        return Fault.MAYBE_A_LEAK if cells[board.WORK_DONE] or cells[board.ITEM] else Fault.OUT_OF_MEMORY

    def _explain(self, ended: Exit) -> str:
        how = self._deaths.describe(ended)
        frozen, self._killed_as_frozen, self._stopped_since = self._killed_as_frozen, None, None
        return f"its runner {frozen or self._watchdog.account_of_kill or how}"

    async def _await_exit_handlers(self) -> None:
        """Wait until the runner has ended, and kill it if its exit handlers take too long."""
        for seconds in range(1, messages.EXIT_HANDLER_SECONDS + 1):
            await asyncio.wait([self._exit], timeout=1)
            if self._exit.done():
                return
            if self._link.closed.done() and seconds >= _SECONDS_WITHOUT_A_DRIVER:
                break
            self._report(messages.TIDYING, seconds)
        self._report(messages.OUTPUT, 0, 2, _CUT_SHORT % seconds)
        self.runner.kill()
        await self._exit

    async def _leave(self) -> None:
        self._send_sample()
        if not self._exit.done() and (self._cells[board.IDLE_AFTER] < 0 or not self._watchdog.busy):
            # An idle runner exits by itself at the end of its input, which lets its atexit handlers run.
            with contextlib.suppress(OSError):
                self.runner.calls.shutdown(socket.SHUT_WR)
            await self._await_exit_handlers()
        self.runner.kill()
        await self._exit
        scratch.remove_own()
        self._forward_remaining_output()
        if self._lanes_open:  # what was sent ahead can run elsewhere
            self._report(messages.HANDBACK, int(self._cells[board.EPOCH]) + 1, int(self._cells[board.STARTED]), None)
        self._detach()
        self._capture.set_reading(False)
        self.runner.close()
        self._waiter.shutdown(wait=False)
        self._link.close()
        await asyncio.wait([self._link.closed], timeout=_TIDY_EXIT_SECONDS)
