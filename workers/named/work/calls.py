"""Saved calls, and named work that waits for other named work."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from workers.coordinator.loop import Changes
from workers.coordinator.peers import Owners
from workers.errors import WorkerLost, WorkersError
from workers.named.work.map_run import NamedMap, Unopened, WorkContext
from workers.protocol import bundles, messages
from workers.protocol import requests as r
from workers.protocol.bundles import bundle, bundle_call
from workers.protocol.calls import CallSpec, CallState, Fault
from workers.protocol.named import HIDDEN
from workers.protocol.parcel import Parcel, Payload
from workers.protocol.relaying import RelayedCall

# A call whose future is in `cluster.saved`: it runs on without its client, and its outcome is stored.

STAGES, CALLS, TICKETS, OUTCOMES = "stages", "calls", "tickets", "outcomes"
"""The kinds of a call's entries: while it waits for others; until it ends; while a worker has it; once it has ended."""


class SavedCall:
    def __init__(self, around: WorkContext, name: str) -> None:
        self._around, self.name = around, name
        self.call: RelayedCall | None = None
        """The call, until it has ended."""
        self.ending: tuple[int, Payload, int | None, float | None] | None = None
        """The call's outcome, payload, worker and timeout."""
        self.changes, self.owners = Changes(), Owners(f"the saved call {name!r}", name)
        self.waiting: tuple[CallSpec, Sequence[str]] | None = None
        """The call while it waits, and the names of the entries whose values that needs."""
        self.token = int.from_bytes(os.urandom(7))
        self.needed_at = time.monotonic()
        self.is_removed = False
        self._worker: int | None = None

    def entries_for(self, call: RelayedCall) -> dict[str, Parcel]:
        """The entries to store, by kind, before `follow` is given that call."""
        entries, place = {}, (self._around.generation, call.order)
        # The ticket comes first, or a successor might take the call for unsent.
        if call.sent_to is not None:
            entries[TICKETS] = bundle((self.name, call.sent_to.id, call.ticket))
        elif call.spec.flags & messages.GANG and call.state is not CallState.QUEUED:  # only its ranks have tickets
            entries[TICKETS] = bundle((self.name, 0, 0))
        return entries | {CALLS: bundle_call((*place, self.name), call.spec)}

    def follow(self, call: RelayedCall) -> None:
        self.call, self._worker = call, call.sent_to and call.sent_to.id
        call.listeners.append(self.hear)

    def recover(self, spec: CallSpec, sent: tuple[int, int] | None) -> None:
        """Take up a stored call. It runs at most once, so one that was sent comes back from that worker or fails."""
        self.call = call = RelayedCall(0, spec, self.hear)
        call.caller, placement = self.owners, self._around.placement
        if sent is None:
            placement.submit(call)
        elif spec.flags & messages.GANG:  # the handover interrupts its ranks, as it does all calls that nobody claims
            call.failed(WorkerLost("The cluster's coordinator died while this gang ran."), Fault.FINAL, -1)
        elif sent[0] in placement.workers:
            self._worker = sent[0]
            placement.inherit(placement.workers[sent[0]], sent[1], call)
        else:
            call.failed(WorkerLost(f"Worker {sent[0]} was lost while the cluster had no coordinator."), Fault.FINAL, -1)

    def launch(self, spec: CallSpec) -> None:
        """Store and queue a call that has waited for its arguments. Raises OSError."""
        entry = bundle_call((self._around.generation, 0, self.name), spec)
        self._around.store.replace(self.name, {CALLS: entry}, [STAGES])
        self.waiting = None
        self.recover(spec, None)

    def end(self, outcome: int, payload: Payload, worker: int | None, timeout: float | None) -> None:
        self.call, self.waiting, self.ending = None, None, (outcome, payload, worker, timeout)
        self.changes.announce()
        self._around.store.put_when_possible(
            OUTCOMES, self.name, self.stored, lambda: self._remove_entries(STAGES, CALLS, TICKETS)
        )

    @property
    def stored(self) -> Parcel:
        assert self.ending is not None
        outcome, payload, *rest = self.ending
        return bundle((self.name, outcome, *rest), [payload])

    def remove(self) -> None:
        """Mark the entry deleted, and stop its call. A call that its client still has goes on for that client."""
        self.is_removed = self.owners.is_deleted = True
        self.changes.announce()
        if self.call is not None:
            self.call.listeners.remove(self.hear)
            if not self.call.listeners:
                self._around.interrupt(self.call)

    def _remove_entries(self, *kinds: str) -> None:
        for kind in kinds:
            self._around.store.remove(kind, self.name)

    def _note_ticket(self, worker: int, ticket: int) -> None:
        self._worker = worker
        try:
            self._around.store.put(TICKETS, self.name, bundle((self.name, worker, ticket)))
        except OSError:  # the next coordinator would take it for unsent, and run it again
            self._remove_entries(CALLS)

    def hear(self, event: r.CallEvent) -> None:
        if self.is_removed or self.call is None:
            return
        timeout = self.call.spec.timeout
        match event:
            case r.CallStarted(_, worker) if worker in self._around.placement.workers:
                self._note_ticket(worker, self._around.placement.next_ticket(worker))
            case r.CallReturned():
                self._remove_entries(TICKETS)
            case r.CallFinished(_, outcome, payload):
                self.end(outcome, payload, self._worker, timeout)
            case r.CallFailed(_, error):
                self.end(messages.FAILED, error, self._worker, timeout)


# Named work that waits for other named work, with no script attached.


async def values_of(names: Sequence[str], entry: Callable[[str], Any]) -> list[Payload]:
    """The values of the saved calls and maps with these names, once all have ended. Raises Unopened."""
    # They are taken now, as a call's name may be given to another later. A map's goes on to its next run.
    entries = list(map(entry, names))
    for at, name in enumerate(names):
        while isinstance(one := entries[at], NamedMap | SavedCall) and not _has_ended(one):
            await one.changes.until(lambda: _has_ended(one) or one.is_removed)
            if one.is_removed and not _has_ended(one):
                entries[at] = entry(name) if isinstance(one, NamedMap) and not one.owners.is_deleted else None
    return list(map(_value_of, names, entries))


def _has_ended(one: NamedMap | SavedCall) -> bool:
    if isinstance(one, SavedCall):
        return one.ending is not None
    return one.tally.is_complete or one.work.is_cancelled or (one.work.total < 0 and one.obstacle is not None)


def _value_of(name: str, one: object) -> Payload:
    if isinstance(one, SavedCall) and one.ending is not None:
        if one.ending[0] > messages.VALUE:
            raise Unopened(*one.ending)
        return one.ending[1]
    if not isinstance(one, NamedMap) or one.owners.is_deleted:
        which = "a future" if name.startswith(HIDDEN) else repr(name)
        raise _failure(f"It did not run: it waited for {which}, which was deleted from cluster.saved or replaced.")
    if one.obstacle is not None and one.work.total < 0:
        raise one.obstacle
    if one.tally.failed:
        first = one.tally.failed[min(one.tally.failed)]
        if (error := one.tally.log.values([[field] for field in first.place])[0]) is not None:
            raise Unopened(first.outcome, error, first.worker, first.timeout)
    if one.tally.done != one.work.total:
        raise _failure(f"It did not run: it waited for the map {name!r}, which did not finish.")
    index = one.tally.index()
    values = one.tally.log.values(index.places(index.run.rows)) if one.work.total else []
    if None in values:
        raise _failure(f"It did not run: some results of the map {name!r} are damaged. Call that map again.")
    return bundles.as_list(values)  # type: ignore[arg-type]


def _failure(text: str) -> Unopened:
    return Unopened.of(WorkersError(text))
