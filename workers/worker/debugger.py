"""pdb in a runner, with its prompt at the driver's terminal."""

import bdb
import contextlib
import io
import linecache
import pdb
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from workers.client.base import Client
from workers.errors import WorkersError
from workers.protocol import requests
from workers.worker.board import ARMED, DEADLINE, Cells
from workers.worker.stacks import is_ours

_one_thread_at_a_time = threading.RLock()


def stop_at(frame: FrameType, client: Client, cells: Cells, header: str | None = None) -> None:
    """What `breakpoint()` does in a call."""
    debugger = _Debugger(client, cells)
    if debugger.open("reached a breakpoint" + (f": {header}" if header else "")):
        debugger.set_trace(frame)


def post_mortem(error: BaseException, client: Client, cells: Cells) -> None:
    """Open the debugger on an error of the user's own code. Never raises, so that the call still ends with `error`."""
    trace = error.__traceback__
    while trace is not None and is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    if trace is None or not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
        return
    debugger, was_armed = _Debugger(client, cells), cells[ARMED]
    with contextlib.suppress(BaseException):
        try:
            cells[ARMED] = 1  # or an interrupt would wait for the user
            if debugger.open(f"raised {traceback.format_exception_only(error)[0].strip()}"):
                debugger.reset()
                debugger.interaction(None, trace)
        finally:
            cells[ARMED] = was_armed
            debugger.close()


class _Terminal(io.StringIO):
    """pdb's input and output. What it writes goes along with its next question."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client
        self.interrupt: KeyboardInterrupt | None = None

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        try:
            line = self._client.ask(requests.Prompt(self.take()))
        except KeyboardInterrupt as interrupt:  # pdb would only ask again
            self.interrupt, line = interrupt, None
        except WorkersError:  # the script with the terminal has gone, and pdb would only ask again
            line = None
        return "continue\n" if line is None else f"{line}\n"


class _Debugger(pdb.Pdb):
    def __init__(self, client: Client, cells: Cells) -> None:
        self._terminal = _Terminal(client)
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True, readrc=False)
        self.prompt = f"(Pdb on worker {client.my_id}) "
        self._client, self._cells = client, cells
        self._is_open = self._is_leaving = self._has_quit = False

    def open(self, why: str) -> bool:
        """Wait for this worker's turn at the driver's terminal. Returns False if there is no terminal."""
        with self._clock_paused(), contextlib.suppress(WorkersError):
            self._is_open = bool(self._client.ask(requests.OpenDebugger(why)))
        self._is_leaving = False
        return self._is_open

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._client.tell(requests.CloseDebugger(self._terminal.take(), self._has_quit))

    def interaction(self, frame: FrameType | None, trace: TracebackType | Any) -> None:
        has_left_the_call = frame is not None and not self._users_frames(frame)
        try:
            if has_left_the_call or not (self._is_open or self.open("reached a breakpoint")):
                self.set_continue()
                return
            with self._clock_paused(), _one_thread_at_a_time:
                super().interaction(frame, trace)
        finally:
            if self._is_leaving:
                self.close()
        if self._terminal.interrupt is not None:
            raise self._terminal.interrupt

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """The stack from where the call begins, and the place of the current frame in it."""
        stack, current = super().get_stack(f, t)
        first = 0
        if f is not None:
            outermost = self._users_frames(f)[-1]
            first = next((depth for depth, (frame, _) in enumerate(stack) if frame is outermost), 0)
        for frame, _ in stack[first:]:
            self._find_source(frame.f_code.co_filename)
        return stack[first:], current - first

    def set_continue(self) -> None:
        self._is_leaving = True
        super().set_continue()

    def set_quit(self) -> None:
        self._is_leaving = self._has_quit = True
        super().set_quit()

    def _users_frames(self, frame: FrameType) -> list[FrameType]:
        """The user's frames, innermost first. Those outside the library's outermost frame only started the runner."""
        frames = [one for one, _ in traceback.walk_stack(frame)]
        calls = [depth for depth, one in enumerate(frames) if one.f_code.co_name == "execute" and _is_ours(one)]
        is_main = threading.current_thread() is threading.main_thread()
        return [one for one in frames[: max(calls, default=0 if is_main else None)] if not _is_ours(one)]

    def _find_source(self, file: str) -> None:
        """Fetch source that only the driver has, such as a notebook's cell or a script on another machine."""
        with contextlib.suppress(WorkersError):
            if not linecache.getlines(file) and (lines := self._client.ask(requests.SourceOf(file))):
                linecache.cache[file] = sum(map(len, lines)), None, list(lines), file

    @contextlib.contextmanager
    def _clock_paused(self) -> Iterator[None]:
        cells, began = self._cells, time.monotonic()
        deadline, cells[DEADLINE] = cells[DEADLINE], 0
        try:
            yield
        finally:
            cells[DEADLINE] = deadline and deadline + time.monotonic() - began


def _is_ours(frame: FrameType) -> bool:
    return is_ours(frame.f_code.co_filename)
