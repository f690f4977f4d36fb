"""A map's files and folders, for the few maps that have any."""

from collections.abc import Sequence
from typing import Any

from workers.maps.feed import Feed
from workers.serialize import pickling, travelling
from workers.worker.batches import MapSpec


def with_files(spec: MapSpec, folder: Any, feed: Feed, *, is_stored: bool, is_lazy: bool) -> MapSpec:
    """Gives the spec its folders, and checks the items if they can be known beforehand."""
    spec = with_folders(spec, folder)
    is_worth_waiting = spec.folders is not None or hasattr(spec.f, "takes_a_folder")
    if travelling.is_in_use() and (is_worth_waiting or feed.is_at_hand) and not feed.is_vast:
        check(spec, feed.foresee(is_lazy=is_lazy) or (), is_stored=is_stored)
    return spec


def with_folders(spec: MapSpec, folder: Any) -> MapSpec:
    if folder is None:
        return spec
    from workers.files.folders import Folders

    return spec._replace(folders=Folders(folder))


def check(spec: MapSpec, items: Sequence[Any], *, is_stored: bool) -> None:
    if travelling.is_in_use():
        from workers.files import checking

        # Most maps of such a script have no file, and looking item by item would slow them.
        is_plain = spec.folders is None and not hasattr(getattr(spec.f, "func", spec.f), "takes_a_folder")
        if is_plain and (type(items) is range or not pickling.files_in(items)):
            return
        checking.check(spec.f, spec.folders, items if spec.star else zip(items), is_stored=is_stored)
