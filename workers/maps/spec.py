"""What every kind of map checks before it runs: its function, iterables, seed and folders, and its items' files."""

from collections.abc import Callable, Sequence
from typing import Any

from workers.client.base import Client
from workers.maps.feed import Feed
from workers.serialize import pickling, travelling
from workers.serialize.overlaps import Overlaps
from workers.serialize.streams import Streams
from workers.worker.batches import MapSpec
from workers.worker.seeds import checked_seed


def checked_spec(
    f: Callable[..., Any],
    iterables: Sequence[object],
    seed: Any,
    folder: Any,
    *,
    reducer: Callable[[Any, Any], Any] | None = None,
    keep_going: bool = True,
) -> MapSpec:
    """The map's spec, from the user's arguments. Raises TypeError or ValueError if one makes no sense."""
    if not callable(f):
        raise TypeError(f"The first argument must be the function to map, not {f!r}.")
    if not iterables:
        raise TypeError("A map needs at least one iterable after the function.")
    spec = MapSpec(f, len(iterables) > 1, checked_seed(seed), reducer, keep_going)
    if folder is None:
        return spec
    from workers.files.folders import Folders  # few maps have any

    return spec._replace(folders=Folders(folder))


def with_overlaps(
    client: Client, spec: MapSpec, iterables: Sequence[Any], work: Streams | None = None, *, is_lasting: bool = False
) -> tuple[MapSpec, tuple[Any, ...]]:
    """The spec with its overlaps, and the iterables to draw from.

    Call it before any item is drawn or copied. `work` has pickled the function.
    """
    if work is None:
        client.look(work := Streams(spec.f))
    if (overlaps := Overlaps.of(spec.f, dict(enumerate(iterables)), work, is_lasting=is_lasting)) is None:
        return spec, tuple(iterables)
    return spec._replace(overlaps=overlaps), overlaps.watching(iterables)


def check_files_ahead(spec: MapSpec, feed: Feed, *, is_stored: bool, is_lazy: bool) -> None:
    """Check the items' files before the map runs, if the items can be known beforehand."""
    is_worth_waiting = spec.folders is not None or hasattr(spec.f, "takes_a_folder")
    if travelling.is_in_use() and (is_worth_waiting or feed.is_at_hand) and not feed.is_vast:
        check_files(spec, feed.foresee(is_lazy=is_lazy) or (), is_stored=is_stored)


def check_files(spec: MapSpec, items: Sequence[Any], *, is_stored: bool) -> None:
    if travelling.is_in_use():
        from workers.files import checking

        # Most maps of such a script have no file, and looking item by item would slow them.
        is_plain = spec.folders is None and not hasattr(getattr(spec.f, "func", spec.f), "takes_a_folder")
        if is_plain and (type(items) is range or not pickling.files_in(items)):
            return
        checking.check(spec.f, spec.folders, items if spec.star else zip(items), is_stored=is_stored)
