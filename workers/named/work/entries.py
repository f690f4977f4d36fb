"""What clients may ask about named maps and `cluster.saved`. Runs on the loop."""

import asyncio
import itertools
import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from workers.coordinator.core.placement import Placement
from workers.coordinator.keeping import Kept
from workers.coordinator.loop import IoLoop
from workers.coordinator.peers import Peer
from workers.coordinator.services import Services
from workers.coordinator.values import Shared
from workers.errors import WorkersError
from workers.named.work import calls, next_run
from workers.named.work.calls import CALLS, OUTCOMES, STAGES, TICKETS, SavedCall
from workers.named.work.disk import BundleFiles
from workers.named.work.files import StoredFiles
from workers.named.work.map_log import Log
from workers.named.work.map_run import CHECKPOINTS, MAPS, NamedMap, Unopened, WorkContext
from workers.protocol import bundles, messages
from workers.protocol import requests as r
from workers.protocol.bundles import bundle, bundle_call, unbundle, unbundle_call
from workers.protocol.calls import Call, CallSpec
from workers.protocol.codec import unpack
from workers.protocol.named import HIDDEN, ItemsNeeded, MapPolicy, MapStatus, MapWork, name_of_a_map
from workers.protocol.parcel import Parcel, Payload
from workers.protocol.relaying import RelayedCall

_HANDLES = "handles"
_SAVED_KINDS = _HANDLES, STAGES, CALLS, TICKETS, OUTCOMES
_QUESTIONS_AT_ONCE = 64
_HIDDEN_KEPT_FOR = 60.0
_SALVAGED_WITHIN = 10.0


class NamedWork:
    def __init__(
        self,
        io: IoLoop,
        placement: Placement,
        interrupt: Callable[[Call], None],
        generation: int,
        folder: str,
        services: Services,
        announce: Callable[[r.Request], object],
        report: Callable[[r.Request], object],
    ) -> None:
        self.store, self._services = BundleFiles(folder, services.revive), services
        self.files = services.files.store = StoredFiles(io, self.store.folder)
        self._around = WorkContext(io, placement, interrupt, generation, self.store, announce, report, services.share)
        self._maps: dict[str, NamedMap] = {}
        self._stages: set[asyncio.Future[None]] = set()
        self._told_of_questions: weakref.WeakSet[object] = weakref.WeakSet()
        self.entries: dict[str, NamedMap | SavedCall | Shared] = {}
        """All of `cluster.saved`, by name. A handle or channel is held as a shared value: its pickle."""

    @property
    def is_running(self) -> bool:
        return any(one.is_running for one in self.maps) or bool(self.calls)

    @property
    def calls(self) -> list[Call]:
        """The calls of named work that have not ended."""
        saved = [one.call for one in self._saved_calls if one.call]
        kept = [one.call for one in self.store.mentioned if isinstance(one, Kept) and one.call]
        return [*saved, *kept, *(call for one in self.maps for call in one.calls)]

    @property
    def maps(self) -> list[NamedMap]:
        return list(self._maps.values())

    @property
    def states(self) -> set[int]:
        """The snapshots that named work needs."""
        waiting = {one.waiting[0].state for one in self._saved_calls if one.waiting}
        return waiting | {call.spec.state for call in self.calls} | {one.work.state for one in self.maps if one.refs}

    @property
    def _saved_calls(self) -> list[SavedCall]:
        return [one for one in self.entries.values() if isinstance(one, SavedCall)]

    def answer(self, peer: Peer, request: r.Request) -> Any:
        """The answer, or something to await for it."""
        try:
            return self._answer(peer, request)
        except OSError as error:
            why = f"{self.store.folder} cannot be written: {error.strerror or error}"
            raise WorkersError(f"The cluster cannot keep this, since {why}.") from None

    def recover(self, *, go_on: bool) -> None:
        """Load what earlier coordinators stored. Unless `go_on`, a map waits for a pmap to join it with new code."""
        store = self.store
        checkpoints: dict[str, dict[int, Payload]] = {}
        for (map_id, index), (checkpoint,) in map(unbundle, store.load(CHECKPOINTS)):
            checkpoints.setdefault(map_id, {})[index] = checkpoint
        for one in [next_run.restored(self._around, entry) for entry in store.load(MAPS)]:
            self.entries[one.name] = self._maps[one.name] = one
            one.recover(checkpoints.get(one.id, {}))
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
        for (name, names), spec in map(unbundle_call, store.load(STAGES)):
            if name not in self.entries:
                self.entries[name] = saved = SavedCall(self._around, name)
                saved.waiting = spec, names
                self._wait_for(names, saved)
        for one in self.maps:
            one.join() if go_on else one.drop_items()
            if one.work.waits_for and one.refs:
                self._wait_for([one.work.waits_for], one)
            elif one.work.waits_for:
                one.obstacle = Unopened.of(ItemsNeeded(f"The map {one.name!r} never got its items. Call it again."))

    def close(self) -> None:
        for task in self._stages:
            task.cancel()
        for one in self.maps:
            one.tally.write()
            one.tally.log.close()
        self.store.close()

    def _answer(self, peer: Peer, request: r.Request) -> Any:
        match request:
            case r.MapNames():
                return list(self._maps)
            case r.OpenMap(name):
                return (one := self._open_map(name)) and (one.id, one.work)
            case r.JoinMap():
                return self._join_map(peer, request)
            case r.ReadMap(name, map_id):
                return self._read_map(peer, self._map(name, map_id), request)
            case r.ReadValues(name, map_id, Parcel(parts=parts)):
                return bundle(None, [one or b"" for one in self._map(name, map_id).tally.log.values(unpack(parts[0]))])
            case r.Collect(name, working_folder):
                return self._collect(peer, name, working_folder)
            case r.CancelMap(name, map_id):
                return self._map(name, map_id).cancel()
            case r.RunAgain(name, map_id, Parcel(parts=parts)):
                self._map(name, map_id).run_again(*unpack(parts[0]))
            case r.Decide(name, map_id, index, verdict, value):
                self._map(name, map_id).decide(index, verdict, value)
            case r.SavedNames(None):
                return [name for name in self.entries if not name.startswith(HIDDEN)]
            case r.SavedNames(only):
                return [only] * (only in self.entries)
            case r.SaveHandle(name, payload):
                self._assign(name, _held(payload), {_HANDLES: bundle(name, [payload])})
            case r.SaveOutcome(name, outcome, payload, worker):
                saved = SavedCall(self._around, name)
                saved.ending = outcome, payload, worker, None
                self._assign(name, saved, {OUTCOMES: saved.stored})
                return saved.token
            case r.SaveCall(name, key):
                if not isinstance(call := peer.call(key), RelayedCall):
                    return None
                if getattr(self.entries.get(name), "call", None) is not call:
                    self._assign(name, saved := SavedCall(self._around, name), saved.entries_for(call))
                    saved.follow(call)
                    saved.owners.add(peer, made_it=True)
                    self._services.hand_to(saved.owners, call)
                return self.entries[name].token  # type: ignore[union-attr]
            case r.SaveStage(name, spec, inputs):
                return self._save_stage(peer, name, spec, inputs)
            case r.LoadSaved(name):
                return self._describe(peer, self.entries[name])
            case r.AwaitSaved(name):
                return self._await_call(peer, self.entries[name])
            case r.Unsave(name):
                self._unsave(name)
        return None

    def _assign(self, name: str, new: SavedCall | Shared, stored: dict[str, Parcel]) -> None:
        """Put a new entry under a name. The old one goes only once the new one is on disk."""
        if isinstance(old := self.entries.get(name), NamedMap):
            raise name_of_a_map(name)
        self.store.replace(name, stored, _SAVED_KINDS)
        self.entries[name] = new
        _let_go_of(old)

    def _join_map(self, script: Peer, request: r.JoinMap) -> str | None:
        old, work, policy = self._open_map(request.name), MapWork(*request.work), MapPolicy(*request.policy)
        entries = unpack(request.entries.parts[0])  # type: ignore[union-attr]
        if (old and old.work.run) != request.seen:
            return None
        if old is None or old.work.run != work.run:
            log = old.tally.log if old else Log(self.store, os.urandom(8).hex())
            one = NamedMap(self._around, request.name, log, work, policy, request.refs)
            self._begin(one, entries, old, request.read_up_to and tuple(request.read_up_to))
        elif (one := old) and request.refs:
            one.tally.note(*entries)
            one.supply(work, request.refs)
        one.owners.add(script, made_it=True)
        one.join(policy)
        return None if one.lacks_items and not request.refs else one.id

    def _begin(self, new: NamedMap, entries: Sequence[Any], old: NamedMap | None, read_up_to: Any = None) -> None:
        next_run.begin(new, entries, old, read_up_to)
        self.entries[new.name] = self._maps[new.name] = new
        if new.work.waits_for:
            self._wait_for([new.work.waits_for], new)

    def _open_map(self, name: str) -> NamedMap | None:
        if not isinstance(one := self.entries.get(name), NamedMap | None):
            raise WorkersError(
                f"The cluster has something other than a map under the name {name!r}. Choose another name, or free"
                f" this one with `del cluster.saved[{name!r}]`."
            )
        return one

    async def _read_map(self, script: Peer, one: NamedMap, request: r.ReadMap) -> MapStatus:
        cursor, was_running = tuple(request.cursor), one.is_running

        def has_news() -> bool:
            has_stopped = one.is_removed or one.tally.is_complete or one.work.is_cancelled
            has_stopped |= bool(one.obstacle and not one.is_running) or was_running != one.is_running
            return bool(has_stopped or cursor != one.tally.log.end or (request.decides and one.questions))

        is_quiet = request.patience and not await one.changes.until(has_news, request.patience)
        if is_quiet and one.questions and not one.is_running and script not in self._told_of_questions:
            self._told_of_questions.add(script)
            text = f"the map {one.name!r} has errors that wait for on_error or retry_if. Call the pmap that has them."
            self._around.announce(r.Notice(text))
        one = self._map(one.name, one.id)
        entries, after = one.tally.log.page(cursor, with_details=request.with_details)
        asked = itertools.islice(one.questions.items(), _QUESTIONS_AT_ONCE if request.decides else 0)
        questions = [(index, may_retry, error.detail, error.payload) for index, (may_retry, error) in asked]
        obstacle = one.obstacle and not one.is_running and (one.obstacle.detail, one.obstacle.payload)
        is_at_end = after == one.tally.log.end
        progress = one.running, len(one.checkpoints), bool(one.salvages) or self.files.has_outputs(one.name)
        return MapStatus(one.work, after, is_at_end, entries, questions, obstacle, *progress)

    async def _collect(self, script: Peer, name: str, working_folder: str | None) -> None:
        if (one := self._maps.get(name)) is not None:
            await one.changes.until(lambda: not one.salvages, _SALVAGED_WITHIN)
        await self.files.hand_over(name, script, working_folder=working_folder)

    def _save_stage(self, script: Peer, name: str, spec: CallSpec, inputs: Sequence[tuple[str, Any]]) -> int:
        for other, token in inputs:
            one = self.entries.get(other)
            if other == name or token != (one.work.run if isinstance(one, NamedMap) else getattr(one, "token", None)):
                raise WorkersError(f"It waits for {other!r} in cluster.saved, which is gone or would be replaced.")
        saved, names = SavedCall(self._around, name), [other for other, _ in inputs]
        self._assign(name, saved, {STAGES: bundle_call((name, names), spec)})
        saved.owners.add(script, made_it=True)
        saved.waiting = spec, names
        self._wait_for(names, saved)
        return saved.token

    def _wait_for(self, names: Sequence[str], stage: NamedMap | SavedCall) -> None:
        async def wait() -> None:
            try:
                values = await calls.values_of(names, lambda name: self.entries.get(name))
                if not stage.is_removed:
                    self._go_on(stage, values)
            except (Unopened, OSError) as error:
                failure = Unopened.of(error)
                if isinstance(stage, NamedMap):
                    stage.obstacle = failure
                    stage.changes.announce()
                elif not stage.is_removed:
                    stage.end(failure.detail[0], failure.payload, *failure.detail[1:])

        self._stages.add(task := self._around.io.spawn(wait()))
        task.add_done_callback(self._stages.discard)

    def _go_on(self, stage: NamedMap | SavedCall, values: list[Payload]) -> None:
        if isinstance(stage, NamedMap):
            self._begin(*(ready := next_run.with_items(stage, values[0])), stage)
            ready[0].join()
        elif stage.waiting is not None and (spec := stage.waiting[0]).function:
            stage.launch(spec._replace(arguments=bundles.with_gaps_filled(spec.arguments, values)))
        else:
            stage.end(messages.VALUE, values[0], None, None)

    def free_hidden(self) -> None:
        """Delete the calls that were saved only for a stage, which no longer needs them."""
        needed = {name for one in self._saved_calls if one.waiting for name in one.waiting[1]}
        needed.update(one.work.waits_for for one in self.maps if one.obstacle is None)
        for one in [one for one in self._saved_calls if one.name.startswith(HIDDEN)]:
            if one.name in needed:
                one.needed_at = time.monotonic()
            # Its script may be about to save another call that needs it.
            elif time.monotonic() > one.needed_at + _HIDDEN_KEPT_FOR and (one.ending or not one.owners.scripts):
                self._unsave(one.name)

    def _unsave(self, name: str) -> None:
        _let_go_of(self.entries.pop(name))
        self._maps.pop(name, None)
        self.files.forget(name)
        self.store.replace(name, {}, _SAVED_KINDS)

    def _map(self, name: str, map_id: str) -> NamedMap:
        if not isinstance(one := self.entries.get(name), NamedMap) or one.id != map_id:
            raise WorkersError(f"The map {name!r} was deleted from cluster.saved.")
        return one

    def _describe(self, script: Peer, one: NamedMap | SavedCall | Shared) -> tuple[str, Any]:
        if not isinstance(one, Shared):
            one.owners.add(script, made_it=False)
        if isinstance(one, NamedMap):
            one.join()
            return "map", None
        return ("call", one.token) if isinstance(one, SavedCall) else ("handle", one.payload)

    async def _await_call(self, script: Peer, one: object) -> tuple[Any, ...]:
        if isinstance(one, SavedCall):
            await one.changes.until(lambda: one.ending or one.is_removed)
            if one.ending is not None:
                await self.files.hand_over(one.name, script)
                return one.ending
        raise WorkersError("The future was deleted from cluster.saved before its call had ended.")


def _let_go_of(entry: NamedMap | SavedCall | Shared | None) -> None:
    if isinstance(entry, NamedMap | SavedCall):
        entry.remove()


def _held(payload: Payload) -> Shared:
    return Shared(None, lambda key, users: None, payload)
