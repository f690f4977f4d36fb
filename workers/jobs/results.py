"""Reading the values and exceptions of a job's items."""

import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workers.api.job import JobCancelled
from workers.errors import LaunchError, WorkerLost, WorkersError
from workers.jobs import layout, outcomes
from workers.jobs.folder import Folder
from workers.jobs.history import History
from workers.jobs.store import Look
from workers.observe import tail
from workers.observe.notices import flush_notices, notify_once
from workers.observe.text import as_text
from workers.store.records import Damaged

_BYTES_AT_ONCE = 16 << 20
_TAIL_BYTES = 8000


class _StoredValue(NamedTuple):
    item: int
    path: str
    offset: int
    size: int
    checksum: int
    due: float
    """By when it is visible on every host."""


def values(folder: Folder, history: History, *, leave_out_unreadable: bool = False) -> dict[int, Any]:
    """Of the items that are done."""
    _pass_notices_on(history)
    found = {}
    for place, body in _bodies(folder, _stored_values(history, "done")):
        try:
            what = f"The result of item {place.item} of {history.name!r}"
            found[place.item] = outcomes.loads_value(_verified(folder, place, body), what)
        except WorkersError as error:
            if not leave_out_unreadable:
                note_modules(error, folder, history.code(history.places[place.item][0]).spec)
                raise
    return found


def note_modules(error: WorkersError, folder: Folder, spec: layout.Spec) -> None:
    """For something stored that could not be loaded."""
    if isinstance(error.__cause__, ImportError | AttributeError) and "project" in spec.code:
        error.add_note(f"The job's own modules are in {folder.path(spec.code['project'])}.")


def error(folder: Folder, look: Look, item: int) -> Exception:
    """What `result` raises for an item that did not succeed."""
    history, status = look.history, look.status.items[item]
    _pass_notices_on(history)
    if stored := [place for place in _stored_values(history, "failed") if place.item == item]:
        place, body = next(_bodies(folder, stored))
        own = outcomes.loads_error(_verified(folder, place, body))
        if history.spec.kind == "command":
            own.add_note(_last_output(folder, history, item).strip())
        return own
    text = f"The job {history.name!r} has no result. {status.reason}"
    if status.state == "cancelled":
        return JobCancelled(text)
    submission, number = history.places[item]
    has_outcome = item in submission.elements[number].outcomes
    kind = WorkerLost if status.state == "lost" else WorkersError if has_outcome else LaunchError
    return kind(text + _last_output(folder, history, item))


def _pass_notices_on(history: History) -> None:
    runs = (run for one in history.submissions for element in one.elements for run in element.runs.values())
    for name, text in (fact for run in runs for fact in run.items() if fact[0].startswith(layout.NOTICE)):
        notify_once(name.removeprefix(layout.NOTICE), as_text(f"in the job {history.name!r}, {text}"))
    flush_notices()


def _last_output(folder: Folder, history: History, item: int) -> str:
    submission, number = history.places[item]
    path, found = layout.log_file(submission.folder, number), submission.elements[number].outcomes.get(item)
    end = found[0].log_end if found else None
    data = (
        folder.read(path, -_TAIL_BYTES)
        if end is None
        else folder.read(path, max(0, end - _TAIL_BYTES), min(end, _TAIL_BYTES))
    )
    return tail.quote(f"The end of its log, {folder.path(path)}", (data or b"").decode(errors="replace"))


def _stored_values(history: History, state: str) -> list[_StoredValue]:
    places = []
    for item, (submission, number) in enumerate(history.places):
        element = submission.elements[number]
        outcome, path = element.outcomes.get(item) or (None, "")
        if outcome and outcome.state == state and outcome.value:
            seen = 0 if submission.plan.local else element.last_run.get("seen", 0)
            offset, size, checksum = outcome.value
            file = f"{path.removesuffix('.states')}.values"
            places.append(_StoredValue(item, file, offset, size, checksum, seen + layout.BEAT + layout.FILE_DELAY))
    return places


def _bodies(folder: Folder, places: Sequence[_StoredValue]) -> Iterator[tuple[_StoredValue, bytes | None]]:
    start = size = 0
    for stop, place in enumerate(places, 1):
        if (size := size + place.size) >= _BYTES_AT_ONCE or stop == len(places):
            some = places[start:stop]
            yield from zip(some, folder.read_all([(one.path, one.offset, one.size) for one in some]), strict=True)
            start, size = stop, 0


def _verified(folder: Folder, place: _StoredValue, body: bytes | None) -> bytes:
    """On NFS an outcome may show before its value does, which is then missing, short or zeros."""
    while body is None or len(body) != place.size or zlib.crc32(body) != place.checksum:
        if time.time() > place.due or (body and len(body) == place.size and body[-1]):
            raise Damaged(
                f"The result of item {place.item} in {folder.path(place.path)} is {'damaged' if body else 'missing'}. "
                f"`resubmit(items=[{place.item}])` computes it again."
            )
        time.sleep(0.5)
        body = folder.read(place.path, place.offset, place.size)
    return body
