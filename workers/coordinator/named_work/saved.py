"""What clients may ask about named maps and `cluster.saved`. Runs on the loop."""

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from workers.coordinator.core.cluster import ClusterCore
from workers.coordinator.keeping import Kept
from workers.coordinator.loop import IoLoop
from workers.coordinator.named_work.calls import CALLS, OUTCOMES, TICKETS, SavedCall
from workers.coordinator.named_work.running import CHECKPOINTS, MAPS, NamedMap, Surroundings
from workers.coordinator.named_work.store import Store
from workers.coordinator.peers import Peer
from workers.coordinator.services import Services
from workers.coordinator.values import Shared
from workers.errors import WorkersError
from workers.protocol import requests as r
from workers.protocol.bundles import bundle, refs_of, target_from, unbundle, unbundle_call
from workers.protocol.calls import Call
from workers.protocol.named_maps import MapPolicy, MapWork, name_of_a_map
from workers.protocol.parcel import Parcel, Payload, Ref
from workers.protocol.relaying import RelayedCall

_HANDLES = "handles"
_SAVED_KINDS = _HANDLES, CALLS, TICKETS, OUTCOMES
_QUESTIONS_AT_ONCE = 64
_QUIET_FOR = 2.0


class NamedWork:
    def __init__(
        self,
        io: IoLoop,
        core: ClusterCore,
        folder: str,
        services: Services,
        announce: Callable[[r.Request], object],
        report: Callable[[r.Request], object],
    ) -> None:
        self.store, self._services = Store(folder, services.revive), services
        self._around = Surroundings(io, core, self.store, announce, report)
        self.entries: dict[str, NamedMap | SavedCall | Shared] = {}
        """A handle or channel is held as a shared value: its pickle."""

    @property
    def is_running(self) -> bool:
        return any(one.is_running for one in self.maps) or bool(self.calls)

    @property
    def calls(self) -> list[Call]:
        """Those that have not ended."""
        saved = [one.call for one in self.entries.values() if isinstance(one, SavedCall) and one.call]
        kept = [one.call for one in self.store.mentioned if isinstance(one, Kept) and one.call]
        return [*saved, *kept, *(call for one in self.maps for call in one.calls)]

    @property
    def maps(self) -> list[NamedMap]:
        return [one for one in self.entries.values() if isinstance(one, NamedMap)]

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        try:
            return self._answer(peer, request)
        except OSError as error:
            why = f"{self.store.folder} cannot be written: {error.strerror or error}"
            raise WorkersError(f"The cluster cannot keep this, since {why}.") from None

    def recover(self, *, go_on: bool) -> None:
        """What earlier coordinators stored. Unless `go_on`, a map waits for a pmap to join it, with today's code."""
        store = self.store
        checkpoints: dict[str, dict[int, Payload]] = {}
        for (map_id, index), (checkpoint,) in map(unbundle, store.load(CHECKPOINTS)):
            checkpoints.setdefault(map_id, {})[index] = checkpoint
        for (name, map_id, work, policy), (refs,) in map(unbundle, store.load(MAPS)):
            policy = MapPolicy(target_from(policy[0]), *policy[1:])
            self.entries[name] = one = NamedMap(self._around, name, map_id, MapWork(*work), policy, refs_of(refs))
            one.recover(checkpoints.get(map_id, {}))
        for name, (payload,) in map(unbundle, store.load(_HANDLES)):
            self.entries[name] = _held(payload)
        for (name, outcome, worker, timeout), (payload,) in map(unbundle, store.load(OUTCOMES)):
            self.entries[name] = saved = SavedCall(self._around, name)
            saved.ending = outcome, payload, worker, timeout
        tickets = {name: (worker, ticket) for (name, worker, ticket), _ in map(unbundle, store.load(TICKETS))}
        for (*_, name), spec in sorted(map(unbundle_call, store.load(CALLS)), key=lambda call: call[0]):
            if name not in self.entries:
                self.entries[name] = saved = SavedCall(self._around, name)
                saved.recover(spec, tickets.get(name))
        for one in self.maps:
            one.join() if go_on else one.drop_items()

    def close(self) -> None:
        for one in self.maps:
            one.results.write()
            one.results.log.close()
        self.store.close()

    def _answer(self, peer: Peer, request: r.Request) -> Any:
        match request:
            case r.JoinMap(name, work, policy, refs):
                return self._join_map(peer, name, MapWork(*work), MapPolicy(*policy), refs)
            case r.ReadMap(name, map_id, cursor, decides):
                return self._read_map(self._map(name, map_id), cursor, decides)
            case r.Decide(name, map_id, index, verdict, value):
                self._map(name, map_id).decide(index, verdict, value)
            case r.SavedNames():
                return list(self.entries)
            case r.SaveHandle(name, payload):
                self._assign(name, _held(payload), {_HANDLES: bundle(name, [payload])})
            case r.SaveOutcome(name, outcome, payload, worker):
                saved = SavedCall(self._around, name)
                saved.ending = outcome, payload, worker, None
                self._assign(name, saved, {OUTCOMES: saved.stored})
            case r.SaveCall(name, key):
                if is_here := isinstance(call := peer.call(key), RelayedCall):
                    assert isinstance(call, RelayedCall)
                    if getattr(self.entries.get(name), "call", None) is not call:
                        self._assign(name, saved := SavedCall(self._around, name), saved.entries_for(call))
                        saved.follow(call)
                        saved.owners.add(peer, made_it=True)
                        self._services.hand_to(saved.owners, call)
                return is_here
            case r.LoadSaved(name):
                return self._describe(peer, self.entries[name])
            case r.AwaitSaved(name):
                return self._await_call(self.entries[name])
            case r.Unsave(name):
                _let_go_of(self.entries.pop(name))
                self.store.replace(name, {}, _SAVED_KINDS)
        return None

    def _assign(self, name: str, new: SavedCall | Shared, stored: dict[str, Parcel]) -> None:
        """The old value goes only once the new one is on disk."""
        if isinstance(old := self.entries.get(name), NamedMap):
            raise name_of_a_map(name)
        self.store.replace(name, stored, _SAVED_KINDS)
        self.entries[name] = new
        _let_go_of(old)

    def _join_map(
        self, script: Peer, name: str, work: MapWork, policy: MapPolicy, refs: Sequence[Ref]
    ) -> tuple[Any, ...] | None:
        if (one := self.entries.get(name)) is None:
            if not refs:
                return None
            one = NamedMap(self._around, name, os.urandom(8).hex(), work, policy, refs)
            one.store()
            one.recover({})
            self.entries[name] = one
        elif not isinstance(one, NamedMap) or (difference := _difference(one.work, work)):
            what = f"a map with {difference}" if isinstance(one, NamedMap) else "something other than a map"
            raise WorkersError(
                f"The cluster has {what} under the name {name!r}. Choose another name, or free this one with"
                f" `del cluster.saved[{name!r}]`, which deletes its results."
            )
        elif refs and one.lacks_items:
            one.supply(work, refs)
        elif not refs and not one.is_running and not one.questions:  # what is left runs with this script's code
            one.drop_items()
        one.owners.add(script, made_it=True)
        one.join(policy)
        if one.lacks_items:
            return None
        return one.id, one.results.done, one.work

    async def _read_map(self, one: NamedMap, cursor: int, decides: bool) -> tuple[Any, ...]:
        results = one.results

        def has_news() -> bool:
            has_stopped = one.is_removed or results.are_complete or (one.obstacle and not one.is_running)
            return bool(has_stopped or cursor < len(results.entries) or (decides and one.questions))

        while not await one.changes.until(has_news, _QUIET_FOR):
            if one.questions and not one.is_running:
                text = (
                    f"the map {one.name!r} has errors that wait for on_error or retry_if. Call the pmap that has them."
                )
                self._around.announce(r.Notice(text))
                await one.changes.until(has_news)
        self._map(one.name, one.id)
        cursor, entries = results.read(cursor, one.run_again)
        asked = itertools.islice(one.questions.items(), _QUESTIONS_AT_ONCE if decides else 0)
        questions = [(index, may_retry, failure.detail, failure.payload) for index, (may_retry, failure) in asked]
        obstacle = one.obstacle and not one.is_running and (one.obstacle.detail, one.obstacle.payload)
        return cursor, len(results.entries), entries, questions, obstacle

    def _map(self, name: str, map_id: str) -> NamedMap:
        if not isinstance(one := self.entries.get(name), NamedMap) or one.id != map_id:
            raise WorkersError(f"The map {name!r} was deleted from cluster.saved.")
        return one

    def _describe(self, script: Peer, one: NamedMap | SavedCall | Shared) -> tuple[str, Any]:
        if not isinstance(one, Shared):
            one.owners.add(script, made_it=False)
        if isinstance(one, NamedMap):
            one.join()
            return "map", (one.id, one.work)
        return ("call", None) if isinstance(one, SavedCall) else ("handle", one.payload)

    async def _await_call(self, one: object) -> tuple[Any, ...]:
        if isinstance(one, SavedCall):
            await one.changes.until(lambda: one.ending or one.is_removed)
            if one.ending is not None:
                return one.ending
        raise WorkersError("The future was deleted from cluster.saved before its call had ended.")


def _let_go_of(entry: NamedMap | SavedCall | Shared | None) -> None:
    if isinstance(entry, NamedMap | SavedCall):
        entry.remove()


def _held(payload: Payload) -> Shared:
    return Shared(None, lambda key, users: None, payload)


def _difference(stored: MapWork, given: MapWork) -> str:
    """Code cannot be compared across versions of Python."""
    if stored.items_digest != given.items_digest:
        return "other arguments"
    is_comparable = stored.python == given.python
    if stored.function != given.function or (is_comparable and stored.function_digest != given.function_digest):
        return "another function, or other code or values in it,"
    return ""
