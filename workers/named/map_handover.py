"""Handing a named map over to the coordinator, which runs it: the items that its store has no good result for."""

import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from workers.client import buffer_cache
from workers.client.base import WITH_THE_CLUSTER
from workers.client.packing import for_workers_of, name_of, pack_code, shown_name
from workers.errors import WorkersError
from workers.evidence.catalogue import Fact
from workers.maps import needs
from workers.maps.live_job import MapCall
from workers.maps.recall import file_checker, work_of
from workers.named import saved
from workers.named.map_job import NamedJob, Reading
from workers.observe.text import name_the_item
from workers.protocol import requests
from workers.protocol.bundles import bundle
from workers.protocol.calls import DRIVER_ID
from workers.protocol.codec import pack
from workers.protocol.named import NOT_YET_KNOWN, MapPolicy, MapWork
from workers.protocol.needs import Need
from workers.protocol.parcel import Parcel, Payload, Ref, private_copy
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.functions import pickler_for
from workers.serialize.streams import FUNCTION, Streams
from workers.snapshot.taking.sources import may_pass_files
from workers.store import inputs, keys, results
from workers.store.former.comparing import FormerGrid
from workers.store.index import NONE, Match
from workers.store.results import Entry
from workers.store.reuse import Reuse
from workers.worker.batches import prepare_items

_BYTES_AT_ONCE = 4 << 20
_INPUTS_AT_ONCE = 1 << 14
_STALE_AFTER, _MOST_LOOKS = 1.0, 2


def start(call: MapCall, items: Sequence[Any], progress: bool | str, *, waits: bool) -> NamedJob:
    """Hand a map over to the coordinator, and return its job. Raises StaleResults."""

    def hand_over(again: Sequence[int] | None) -> Reading:
        handover = _Handover(call if again is None else call.with_current_code())
        while not handover.offer(items, again):  # the map has changed since
            handover.look()
        job.classes = handover.work.uses.classes
        return handover.reading

    job = NamedJob(call.client, _name_of(call), call.policy, progress, call.spec.star, items, hand_over, waits=waits)
    return job.begin(hand_over(None))


def start_later(call: MapCall, columns: Sequence[Any], progress: bool | str) -> NamedJob | None:
    """Hand over a map with unfinished futures among its items. None if only this script can wait for them."""
    handover = _Handover(call)
    if not handover.offer_stage(columns):
        return None
    job = NamedJob(call.client, _name_of(call), call.policy, progress, call.spec.star)
    job.classes = handover.work.uses.classes
    return job.begin(handover.reading)


def _name_of(call: MapCall) -> str:
    assert call.keeping is not None and call.keeping.name is not None
    return call.keeping.name


class _Handover:
    def __init__(self, call: MapCall) -> None:
        client, target, spec, policy, keeping = call
        if client.my_id != DRIVER_ID:
            raise WorkersError("Only a script can give a map a name, and this is a worker.")
        if target == DRIVER_ID:
            raise ValueError("A named map runs on workers, so its pool cannot be the driver.")
        assert keeping is not None
        self._client, self._spec, self._name, self._choices = client, spec, _name_of(call), keeping.choices
        has_handlers = policy.retry_if is not None, policy.on_error is not None
        self._policy = MapPolicy(target, *policy[:4], *has_handlers, policy.labels_output)
        self._need_of, self._seconds = policy.need_of, dict[int, float]()
        self.work, self._checked = work_of(client, spec), dict[Fact, bytes | None]()
        self._looks_left = _MOST_LOOKS
        self.look()

    def look(self) -> None:
        self.reading, self._looked_at = Reading(self._client, self._name), time.monotonic()
        self.reading.open()
        self.reading.collect(anywhere=True)
        self._reuse = Reuse(self.reading.index, self.work, self._choices, self._check_files)

    def _check_files(self, facts: list[Fact]) -> list[bytes | None]:
        if new := [fact for fact in facts if fact not in self._checked]:
            self._checked.update(zip(new, file_checker(self._client, self._policy.target)(new), strict=True))
        return [self._checked[fact] for fact in facts]

    def offer(self, items: Sequence[Any], again: Sequence[int] | None) -> bool:
        """Offer the items to the coordinator. False if the map has changed, and needs another `look`.

        With `again`, those items run and all other results of the present run stay.
        """
        index, present, reuse, spec = self.reading.index, self.reading.work, self._reuse, self._spec
        if any(one.former for one in index.catalogues.values()):
            reuse.former = FormerGrid(
                spec.f, "map", spec.seed, lambda count: [(one if spec.star else (one,), {}) for one in items[:count]]
            )
        names, found = reuse.survey(items)
        # What the running map has finished meanwhile would count as missing, and run again.
        if self._looks_left and self.reading.is_active and time.monotonic() > self._looked_at + _STALE_AFTER:
            self._looks_left -= 1
            return False
        self._seconds = reuse.seconds_of(found)
        if again is not None:
            found = Match(list(index.run.rows), {})
            for position in again:
                found.rows[position] = NONE
        elif present is not None and reuse.is_current(present.catalogue) and self._fits(present, names, found):
            if self._need_of is None and self._join(present, [], []):  # its needs may be others now
                return True
            missing = [position for position, row in enumerate(index.run.rows) if row == NONE]
            work, refs = self._handed_over(present.run, items, names, missing)
            return self._join(work, refs, [(results.CATALOGUE, self.work.uses.stored)])
        self._refuse_to_displace()
        carries_over = again is not None or self._carries_over(found)
        rows = reuse.settle(found)
        run, missing = os.urandom(8), [position for position, row in enumerate(rows) if row == NONE]
        entries = [*index.copies(run, rows), *self._about_the_code()]
        for start in range(0, len(items), _INPUTS_AT_ONCE):
            some = items[start : start + _INPUTS_AT_ONCE]
            entries.append(inputs.entry(run, range(start, start + len(some)), some, star=spec.star))
        del rows, found
        return self._join(*self._handed_over(run, items, names, missing), entries, carries_over=carries_over)

    def offer_stage(self, columns: Sequence[Any]) -> bool:
        """Offer a map whose items a worker is yet to prepare. The coordinator then finds the good results itself."""
        if may_pass_files() or self._need_of:  # only the script can send files on, or tell what items need
            return False
        streams = Streams(self._spec.f, outlives_script=True)
        for column in columns:
            streams.note(getattr(column, "classes", ()))
            self.work.add_code(getattr(column, "classes", ()))
        code = self._code(streams)
        streams.items = (0,)
        if streams.residents():  # each item needs random streams that only this script can derive
            return False
        self._refuse_to_displace()
        self._carries_over(None)
        good = self._reuse.good_versions()
        run = os.urandom(8)
        if (waits_for := saved.hidden_call(self._client, prepare_items, (columns, self._spec.seed, run))) is None:
            return False
        work = self._described(run, b"", NOT_YET_KNOWN, streams)._replace(waits_for=waits_for, good=good)
        while not self._join(work, [code], self._about_the_code()):
            self.look()
        return True

    def _carries_over(self, found: Match | None) -> bool:
        present, status = self.reading.work, self.reading.status
        return bool(present and status and self._reuse.carries_over(present.catalogue, found, status.checkpoints))

    def _fits(self, present: MapWork, names: bytes, found: Match) -> bool:
        """Whether the present run is of these items, and none of its results is out of date."""
        is_same_grid = present.total == len(found.rows) and present.grid in (b"", keys.hashed(names))
        rows, keeps = self.reading.index.run.rows, self._choices.stale == "keep"
        return is_same_grid and not any(keeps or rows[position] != NONE for position in found.stale)

    def _refuse_to_displace(self) -> None:
        present = self.reading.work
        if present is not None and self.reading.is_active and not self._reuse.is_of_this_work(present.catalogue):
            raise WorkersError(
                f"The map {self._name!r} is still running {present.function}, with another function or other bound"
                f" arguments than these. Choose another name, or first call `cluster.saved[{self._name!r}].cancel()`."
            )

    def _about_the_code(self) -> list[Entry]:
        accepted = self._reuse.take_accepted()
        return [(results.CATALOGUE, self.work.uses.stored), *([(results.ACCEPTED, accepted)] if accepted else [])]

    def _join(self, work: MapWork, refs: list[Ref], entries: list[Entry], *, carries_over: bool = False) -> bool:
        reading = self.reading
        seen = reading.work and reading.work.run, reading.cursor if carries_over else None
        request = requests.JoinMap(self._name, work, self._policy, refs, Parcel([memoryview(pack(entries))]), *seen)
        if (map_id := self._client.ask(request)) is not None:
            reading.follow(map_id, work)
        return map_id is not None

    def _handed_over(
        self, run: bytes, items: Sequence[Any], names: bytes, missing: Sequence[int]
    ) -> tuple[MapWork, list[Ref]]:
        """The map's description, and its code and items as shared values, freed if this client goes half way."""
        if not missing:
            return self._described(run, keys.hashed(names), len(items), None), []
        wants: dict[int, Need] = {}
        if self._need_of is not None:
            wants = needs.of_all(self._client, self._policy.target, self._need_of, self._spec, items, missing)
        streams = Streams(self._spec.f, outlives_script=True)
        refs = [self._code(streams)]
        for positions, payloads in self._pickled(items, missing, streams):
            head: tuple[Any, ...] = positions, results.keys_at(names, positions)
            if wants or self._seconds:
                head += ([(wants.get(position), self._seconds.get(position)) for position in positions],)
            refs.append(self._client.ask(requests.Share(bundle(head, payloads))))
        return self._described(run, keys.hashed(names), len(items), streams), refs

    def _code(self, streams: Streams) -> Ref:
        if not self._client.has_had_workers:
            raise WorkersError(f"The map {self._name!r} would run on workers, and none was added. See add_workers.")
        streams.items = FUNCTION
        ref: Ref = self._client.ask(requests.Share(private_copy(pack_code(self._client, self._spec.code(), streams))))
        return ref

    def _described(self, run: bytes, grid: bytes, total: int, streams: Streams | None) -> MapWork:
        uses = self.work.uses
        work = MapWork(run, shown_name(self._spec.f), uses.id, grid, total, self._spec.options)
        work = work._replace(has_folders=self._spec.folders is not None)
        if streams is None:
            return work
        self._client.keep_state(WITH_THE_CLUSTER, state := self._client.state(streams))
        return work._replace(state=state.number, watch=pack(uses.watch()))

    def _pickled(
        self, items: Sequence[Any], missing: Sequence[int], streams: Streams
    ) -> Iterator[tuple[Sequence[int], Sequence[Payload]]]:
        streams.items = (0,)
        needs_streams = bool(streams.residents())
        for part in (missing[at : at + _INPUTS_AT_ONCE] for at in range(0, len(missing), _INPUTS_AT_ONCE)):
            some = list(map(items.__getitem__, part))
            is_light = not needs_streams and pickling.SCALARS.issuperset(map(type, some))
            if is_light and (atoms := pickling.dumps_atoms(some)):
                yield part, atoms
                continue
            payloads, start, size = list[Payload](), 0, 0
            for stop, (position, item) in enumerate(zip(part, some, strict=True), 1):
                payload = None if needs_streams else pickling.dumps_plain(item)
                payloads.append(payload if type(payload) is bytes else self._pickled_item(position, item, streams))
                if (size := size + len(payloads[-1]) + 64) > _BYTES_AT_ONCE or stop == len(part):
                    yield part[start:stop], payloads
                    payloads, start, size = [], stop, 0

    def _pickled_item(self, position: int, item: Any, streams: Streams) -> Payload:
        streams.items = (position,)
        try:
            payload = for_workers_of(
                self._client, lambda: pickling.dumps(item, snapshot=False, streams=streams, kind=pickler_for(streams))
            )
        except Exception as error:
            failure = payload_error("An argument", "pickled", error)
            name_the_item(failure, name_of(self._spec.f), position, item if self._spec.star else (item,))
            raise failure from error
        return buffer_cache.thinned(self._client, payload)
