"""A named map's side in a client: handing it over, and following it. The coordinator runs it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from workers.api import stash
from workers.api.batch import MapSpec
from workers.api.feed import Feed
from workers.api.mapping import Policy
from workers.api.packing import error_of, for_workers_of, name_of, pack_code, pack_value, shown_name, unpack_value
from workers.client.base import WITH_THE_CLUSTER, Client
from workers.errors import WorkersError
from workers.journal import likeness, uses
from workers.observe.inputs import name_the_item
from workers.observe.notices import notify
from workers.observe.progress import progress_bar
from workers.protocol import requests
from workers.protocol.bundles import bundle, unbundle
from workers.protocol.calls import DRIVER_ID, Target
from workers.protocol.handshake import Versions
from workers.protocol.named_maps import DONE, GIVE_UP, RETRY, USE_VALUE, ItemsNeeded, MapPolicy, MapWork
from workers.protocol.parcel import Payload, Ref, private_copy
from workers.serialize import pickling
from workers.serialize.failures import payload_error
from workers.serialize.streams import Streams

_DRAWN_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 4 << 20
_MOST_ITEMS = 10_000_000
_NO_HANDLERS = Policy()


def run(
    client: Client, target: Target, name: str, spec: MapSpec, feed: Feed, policy: Policy, progress: bool | str
) -> list[Any]:
    if client.my_id != DRIVER_ID:
        raise WorkersError("Only a script can give a map a name, and this is a worker.")
    if target == DRIVER_ID:
        raise ValueError("A named map runs on workers, so its pool cannot be the driver.")
    items = _all_of(feed)
    with contextlib.suppress(ItemsNeeded):
        return _join(client, target, name, spec, items, policy, progress)
    return _join(client, target, name, spec, items, policy, progress)


def _join(
    client: Client, target: Target, name: str, spec: MapSpec, items: list[Any], policy: Policy, progress: bool | str
) -> list[Any]:
    arguments: list[tuple[Any, dict[str, Any]]] = [(item if spec.star else (item,), {}) for item in items]
    digests = likeness.of_function(spec.f, arguments), likeness.of_arguments("map", spec.seed, arguments)
    work = MapWork(shown_name(spec.f), *digests, *Versions.here(), len(items), spec.options, 0, uses.uses_of(spec.f))
    rules = MapPolicy(target, *policy[:4], policy.retry_if is not None, policy.on_error is not None)
    if (joined := client.ask(requests.JoinMap(name, work, rules, []))) is None:
        if not client.has_had_workers:
            raise WorkersError(f"The map {name!r} would run on workers, and none was added. See add_workers.")
        refs = list(_handed_over(client, spec, items, streams := Streams(spec.f, outlives_script=True)))
        client.keep_state(WITH_THE_CLUSTER, state := client.state(streams))
        joined = client.ask(requests.JoinMap(name, work._replace(state=state.number), rules, refs))
    map_id, done, stored = joined[0], joined[1], MapWork(*joined[2])
    if stored.python == work.python and (changed := uses.changed(stored.uses, work.uses)):
        notify(
            f"the map {name!r} began before {uses.listed(changed)} changed, so some or all of its results are of the"
            f" earlier version. To run it anew, choose another name, or `del cluster.saved[{name!r}]`."
        )
    with contextlib.ExitStack() as resources:
        reader = MapReader(client, name, map_id, work, policy, [args for args, _ in arguments])
        if progress:
            label = progress if isinstance(progress, str) else name
            reader.bar = resources.enter_context(progress_bar(total=len(items), initial=done, desc=label, miniters=0))
        return reader.results()


def _all_of(feed: Feed) -> list[Any]:
    items: list[Any] = []
    while not feed.exhausted:
        if max(feed.total or 0, len(items)) > _MOST_ITEMS:
            raise ValueError(f"A named map takes all its items at once, and at most {_MOST_ITEMS:,}.")
        items += feed.draw(_DRAWN_AT_ONCE).items
    if feed.error is not None:
        raise feed.error
    return items


def _handed_over(client: Client, spec: MapSpec, items: Sequence[Any], streams: Streams) -> Iterator[Ref]:
    """Its code, then bundles of its items. As shared values, they are freed if this client goes half way."""
    yield client.ask(requests.Share(private_copy(pack_code(client, spec.code, streams))))
    payloads: list[Payload] = []
    size = 0
    for index, item in enumerate(items):
        streams.items = (index,)
        try:
            payload = for_workers_of(client, lambda: pickling.dumps(item, snapshot=False, streams=streams))  # noqa: B023
        except Exception as error:
            failure = payload_error("An argument", "pickled", error)
            name_the_item(failure, name_of(spec.f), index, item if spec.star else (item,))
            raise failure from error
        payloads.append(payload := stash.thinned(client, payload))
        if (size := size + len(payload)) > _BYTES_AT_ONCE or index == len(items) - 1:
            yield client.ask(requests.Share(bundle(None, payloads)))
            payloads, size = [], 0


class MapReader:
    """Reads a map's results as they are recorded, and answers what the coordinator cannot decide by itself."""

    bar: Any = None

    def __init__(
        self,
        client: Client,
        name: str,
        map_id: str,
        work: MapWork,
        policy: Policy = _NO_HANDLERS,
        inputs: Sequence[Sequence[Any]] | None = None,
    ) -> None:
        self._client, self._map, self._work, self._policy, self._inputs = client, (name, map_id), work, policy, inputs
        self._values: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}

    def results(self) -> list[Any]:
        try:
            self._follow()
        except BaseException as error:
            vars(error)["partial"] = dict(sorted(self._values.items()))
            error.add_note(
                f"{len(self._values)} of {self._work.total} items of the map {self._map[0]!r} are done. It stays with"
                " the cluster, and the same call joins it again; with more retries, failed items run again."
                f" `del cluster.saved[{self._map[0]!r}]` stops it, and deletes its results."
            )
            raise
        finally:
            self._client.after_output()
        return [self._values[index] for index in range(self._work.total)]

    def _follow(self) -> None:
        cursor, decides = 0, self._policy.retry_if is not None or self._policy.on_error is not None
        while len(self._values) < self._work.total:
            cursor, end, entries, questions, obstacle = self._client.ask(requests.ReadMap(*self._map, cursor, decides))
            for kind, indices, detail, parcel in entries:
                for index, payload in zip(indices, unbundle(parcel)[1], strict=True):
                    self._take(index, payload) if kind == DONE else self._fail(index, _opened(detail, payload))
            for index, may_retry, detail, payload in questions:
                self._decide(index, may_retry, _opened(detail, payload))
            if self.bar is not None:
                self.bar.update(max(0, len(self._values) - self.bar.n))
            if cursor == end and self._errors:
                raise self._errors[min(self._errors)]
            if cursor == end and obstacle and not questions:
                raise _opened(*obstacle)

    def _take(self, index: int, payload: Payload) -> None:
        try:
            self._values[index] = unpack_value("The result", payload)
        except Exception as error:
            self._fail(index, error)

    def _fail(self, index: int, error: Exception) -> None:
        if self._policy.on_error is None:
            self._errors[index] = self._named(index, error)
        else:
            self._values[index] = self._policy.on_error(self._named(index, error))

    def _decide(self, index: int, may_retry: bool, error: Exception) -> None:
        retry_if, on_error = self._policy.retry_if, self._policy.on_error
        verdict, value = GIVE_UP, None
        if may_retry and (retry_if is None or retry_if(error)):
            verdict = RETRY
        elif on_error is not None:
            verdict, value = USE_VALUE, on_error(self._named(index, error))
        payload = pack_value(self._client, "The value that on_error gave", value)
        self._client.tell(requests.Decide(*self._map, index, verdict, payload))

    def _named(self, index: int, error: Exception) -> Exception:
        name_the_item(error, self._work.function, index, None if self._inputs is None else self._inputs[index])
        return error


def _opened(detail: Sequence[Any], payload: Payload) -> Exception:
    return error_of(detail[0], payload, detail[1], detail[2])
