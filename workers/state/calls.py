"""Running calls in the driver's state: what a runner and a job have in common."""

import socket
import sys
import types
from typing import Any

from workers import cpython
from workers.execution.board import Cells
from workers.execution.running import Running
from workers.observe import reports
from workers.serialize import buffers, lookups, streams
from workers.serialize.by_value import Namespace
from workers.serialize.identities import Identities
from workers.state.follower import Follower

_SEEDING = frozenset({"seed", "manual_seed"})


class FollowingCall(Running):
    follower: Follower | None = None
    """None until the process has been told where it was launched from."""

    def __init__(self, place: str, cells: Cells | None, namespace: Namespace | None) -> None:
        super().__init__(place, cells, namespace)
        if namespace is not None:
            if (watching := sys.modules.get("workers.state.watcher")) is not None:
                watching.watcher.stop()
            streams.watched = Identities()
            # Any other child would run the driver's script again, and lack the functions that came by value.
            cpython.fork_by_default()

    def follow_with(self, follower: Follower) -> None:
        self.follower, follower.on_switch = follower, self.functions.clear

    def enter_state(self, number: int) -> None:
        self.state = 0  # an interrupt may stop it half way
        if self.follower is not None:
            self.follower.follow(number)
        self.state = number

    def note_imports(self) -> None:
        if self.follower is not None:
            self.follower.catch_up()

    def review(self, f: Any, arguments: Any) -> None:
        drawn = streams.watched is not None and streams.watched.entries and list(streams.drawn_from())
        if drawn and not _seeds_for_itself(f, arguments):
            reports.send({"kind": "drew", "generators": drawn, "items": [self.items[0], self.items[-1]]})
        if self.follower is not None and self.follower.has_doubts:
            self.follower.report_doubts(f, arguments)
        for path in buffers.written_from_afar and buffers.flush_written_from_afar():
            reports.notice(
                path,
                f"a call on {socket.gethostname()} wrote to the memory map {path} of another host. A network file"
                " system may lose writes of different hosts to the same page, and the script's map may show them late."
                " Return the values instead, or give each host its own file.",
            )

    def note_error(self, error: BaseException) -> None:
        notes: list[str] = []
        if isinstance(error, ValueError | TypeError) and "read-only" in str(error):
            notes += map(buffers.READ_ONLY_ADVICE.format, sorted(buffers.copied))
        if lookups.may_have_failed(error, self.looks_up_names):
            notes.append(lookups.ADVICE)
        if self.follower is not None and isinstance(error, Exception):
            notes += [
                f"The script imported {name}, and this process has not. If that is a plug-in which the call needs,"
                " import it inside the function, or with everywhere()."
                for name in self.follower.missing_plug_ins(error)
            ]
        if notes := [note for note in notes if note not in getattr(error, "__notes__", ())]:
            vars(error).setdefault("__notes__", []).extend(notes)  # even if it is frozen


def _seeds_for_itself(f: Any, arguments: Any) -> bool:
    from workers.shipping.reach import reach

    codes = (use.value.__code__ for use in reach([f, arguments]) if type(use.value) is types.FunctionType)
    return any(not _SEEDING.isdisjoint(lookups.method_names(code)) for code in codes)
