"""The runners that have a shared value for their hosts, or are receiving it, and from whom each takes it.

Each passes the bytes on as they arrive, and a newcomer goes to one that serves nobody. So the hosts form a chain, every
link carries the value once, and the last has it hardly later than the first.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from workers.coordinator.peers import Peer

_MOST_FAILURES = 2
"""After this many sources have failed it, a runner takes the rest from the coordinator."""


@dataclass(eq=False)
class Member:
    peer: Peer
    group: str
    source: "Member | None" = None
    is_whole: bool = False
    is_suspect: bool = False
    """It has let a reader down, and is not asked again."""
    failed_it: set[Peer] = field(default_factory=set)


class Chain:
    def __init__(self) -> None:
        self.members: dict[Peer, Member] = {}
        """In the order in which they came."""

    def choose_source(self, reader: Member, may_reach: Callable[[Peer], bool]) -> Member | None:
        """None for the coordinator. One that came later must be whole, as it may be taking the value from `reader`."""
        self.members = {peer: member for peer, member in self.members.items() if not peer.is_gone}
        reader.source, candidates, came_before = None, [], True
        for member in self.members.values():
            if member is reader:
                came_before = False
            elif (came_before or member.is_whole) and not member.is_suspect and may_reach(member.peer):
                candidates.append(member)
        candidates = [member for member in candidates if member.peer not in reader.failed_it]
        if candidates and len(reader.failed_it) < _MOST_FAILURES:
            load = Counter(member.source for member in self.members.values() if not member.is_suspect)
            reader.source = min(candidates, key=lambda one: (one.group != reader.group, load[one], not one.is_whole))
        return reader.source
