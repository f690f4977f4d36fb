"""Running calls in their snapshots: what a runner and a job have in common."""

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

from workers import cpython
from workers.execution.board import Cells
from workers.execution.running import Running
from workers.observe import reports
from workers.serialize import buffers, caches, lookups, streams
from workers.serialize.by_value import Namespace
from workers.state.follower import Follower

if TYPE_CHECKING:
    from workers.shipping.placing import IncludedFiles


class FollowingCall(Running):
    follower: Follower | None = None
    """None until the process has been told where it was launched from."""
    files: "IncludedFiles | None" = None
    group = ""

    def __init__(self, place: str, cells: Cells | None, namespace: Namespace | None) -> None:
        super().__init__(place, cells, namespace)
        if namespace is not None:
            if (watching := sys.modules.get("workers.state.watcher")) is not None:
                watching.watcher.stop()
            streams.begin_running_calls()
            # Any other child would run the driver's script again, and lack the functions that came by value.
            cpython.fork_by_default()

    def follow_with(self, follower: Follower) -> None:
        self.follower, follower.on_change = follower, self.functions.clear

    def enter_state(self, number: int) -> None:
        if (follower := self.follower) is None:
            return
        if number != self.state:
            self.state = 0  # an interrupt may stop it half way
            follower.follow(number)
            self.state = number
        if follower.main_globals and self.namespace is not None:
            self.namespace.bind(follower.main_globals)
        if follower.lasting and self.namespace is not None:
            self.namespace.refresh(follower.lasting)
        if self.files is not None:
            self.files.enter(follower.manifest.files.get(self.group, {}))

    def start_afresh(self, modules: Collection[str]) -> None:
        """Forget what calls have kept in modules and caches, and import these modules anew."""
        caches.kept.clear()
        if self.follower is not None and (number := self.state):
            self.follower.reset(modules)
            self.state = 0
            self.enter_state(number)

    def note_imports(self) -> None:
        if self.follower is not None:
            self.follower.catch_up()

    def changed_module_data(self) -> str:
        return self.follower.changed_in_place() if self.follower else ""

    def report_draws(self, tokens: list[str]) -> None:
        reports.send({"kind": "drew", "generators": tokens})

    def leave(self) -> None:
        super().leave()
        if self.files is not None:
            self.files.leave()

    def note_error(self, error: BaseException) -> None:
        notes: list[str] = []
        if isinstance(error, ValueError | TypeError) and "read-only" in str(error):
            notes += map(buffers.READ_ONLY_ADVICE.format, sorted(buffers.copied))
        if lookups.may_have_failed(error, self.looks_up_names):
            notes.append(lookups.ADVICE)
        if notes := [note for note in notes if note not in getattr(error, "__notes__", ())]:
            vars(error).setdefault("__notes__", []).extend(notes)  # even if it is frozen
