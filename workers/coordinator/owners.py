"""Which script a named cluster's work belongs to. Its calls to id 1 run there."""

from workers.coordinator.peers import Peer


class Owners:
    """The scripts that have made or waited for some work that outlives them. Its calls name this as their caller."""

    def __init__(self, work: str) -> None:
        self.work = work
        """What to call it in a message."""
        self.is_deleted = False
        self._scripts: list[Peer] = []

    @property
    def scripts(self) -> list[Peer]:
        """Those that are still attached, the one with the best claim first."""
        return [script for script in self._scripts if not script.is_gone]

    def add(self, script: Peer, *, made_it: bool) -> None:
        """The last script to make the work has the best claim. One that only waits for the result comes last."""
        if script.worker is None and (made_it or script not in self._scripts):
            others = [other for other in self.scripts if other is not script]
            self._scripts = [script, *others] if made_it else [*others, script]
