"""The driver's terminal or notebook, while a worker's debugger has it. Its methods run on helper threads."""

import builtins
import linecache
import os
import select
import sys
import threading
import time
from typing import Any

from workers import cpython
from workers.client.base import Client
from workers.client.state import waits_of
from workers.observe.notices import notify_once
from workers.protocol import requests
from workers.threads import OWN_THREADS, Once, in_background

_POLL = 0.05


class Terminal:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._closed = Once()
        """Settled when the present turn ends, which may be in the middle of a prompt."""

    def answer(self, request: requests.Request) -> Any:
        match request:
            case requests.OpenDebugger(why):
                return self._open(why)
            case requests.Prompt(text):
                return self._prompt(text, self._closed)
        assert isinstance(request, requests.SourceOf)
        return linecache.getlines(request.file)

    def close(self, last_text: str) -> None:
        """End the debugger's turn and show its last text, without blocking."""
        self._closed.settle()
        if last_text:
            in_background(_show, last_text)

    def _open(self, why: str) -> bool:
        if not _has_user():
            notify_once(
                ("no terminal", why.partition(" ")[0]), f"{why}, and goes on: there is no terminal to debug at."
            )
            return False
        self._closed = Once()
        self._client.after_output()
        _show(f"hpc-workers: {why}\n")
        if self._closed.wait(_POLL) or not self._may_ask():
            _show("Its debugger opens when you wait for the result.\n")
        return True

    def _may_ask(self) -> bool:
        """Whether we may prompt now.

        At Python's own prompt, or between two cells, what the user types is not for us.
        """
        if _kernel() is not None:
            return getattr(builtins.input, "__self__", None) is _kernel()
        return waits_of(self._client).is_blocked or not hasattr(sys, "ps1")

    def _prompt(self, text: str, closed: Once) -> str | None:
        output, newline, prompt = text.rpartition("\n")
        while not closed.done():
            if not self._may_ask():
                closed.wait(_POLL)
                continue
            self._client.after_output()
            _show(output + newline)
            output = newline = ""
            try:
                line = self._ask_notebook(prompt, closed) if _kernel() else _ask_terminal(prompt, closed)
            except EOFError:
                return "EOF"
            except Exception:  # the terminal has gone, or this cell's front end takes no input
                return None
            if line is not None:
                return line
        return None

    def _ask_notebook(self, prompt: str, closed: Once) -> str | None:
        """Ask for a line in a notebook.

        None if the turn or the cell ends first. The question is then withdrawn, as one that was left open would take a
        later answer.
        """
        answer = Once()

        def ask() -> None:
            try:
                answer.settle(input(prompt))
            except BaseException as error:
                answer.settle(error=error)

        asking = threading.Thread(target=ask, name=f"{OWN_THREADS}prompt", daemon=True)
        asking.start()
        while not answer.wait(_POLL):
            if closed.done() or not self._may_ask():
                cpython.interrupt_thread(asking)
                return None
        line, error = answer.outcome()
        if error is not None:
            raise error
        return str(line)


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules and "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def _has_user() -> bool:
    if (kernel := _kernel()) is not None:
        return bool(getattr(kernel, "_allow_stdin", False))
    try:
        # A script in the background would be stopped if it read from its terminal.
        return sys.stdin.isatty() and (sys.platform == "win32" or os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp())
    except (AttributeError, OSError, ValueError):
        return False


def _ask_terminal(prompt: str, closed: Once) -> str | None:
    """Ask for a line at the terminal. It avoids `input`, which nothing could stop when the turn ends."""
    _show(prompt)
    while not closed.done():
        if (line := _typed_line()) == "":
            raise EOFError
        if line is not None:
            return line.rstrip("\r\n")
    _show("\n")
    return None


def _typed_line() -> str | None:
    """The line that the user has typed, or None if none comes within a moment."""
    if sys.platform == "win32":
        import msvcrt

        time.sleep(_POLL)
        return sys.stdin.readline() if msvcrt.kbhit() else None
    if not select.select([sys.stdin], [], [], _POLL)[0]:
        return None
    return os.read(sys.stdin.fileno(), 1 << 16).decode(sys.stdin.encoding, "replace")


def _show(text: str) -> None:
    """Show text to the user, on standard error if standard output is going to a file or a pipe."""
    print(text, end="", file=sys.stdout if _kernel() or sys.stdout.isatty() else sys.stderr, flush=True)
