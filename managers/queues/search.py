"""Where queue files are looked for."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from managers.base import PathLike
from managers.queues.files import FILE_NAMES, Queue, pick, read_queues
from managers.queues.folders import LocalFolder, near_file
from managers.queues.values import slip_for, suggestion

VARIABLE = "WORKERS_QUEUES"
SITE_FOLDER = r"%ProgramData%\hpc-workers\queues" if sys.platform == "win32" else "/etc/hpc-workers/queues"


class NoSuchQueue(ValueError):
    """The files are in order, but the name is not in them."""

    def __init__(self, text: str, names: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.names = names


def find_queue(name: str | None, config: PathLike | None) -> Queue:
    """From the first place that has it. Later places are not read."""
    if not isinstance(name, str | None):
        raise TypeError(f"The queue's name comes first, then the number of workers: from_queue('gpu', {name!r}).")
    seen: list[Queue] = []
    for queues in _each_place(config):
        if queue := pick(queues, name):
            return queue
        seen += queues
    if not seen:
        raise _no_files()
    names = list(dict.fromkeys(queue.full_name for queue in seen))
    spellings = [*names, *(queue.name for queue in seen)]
    near = suggestion(name or "", spellings)
    missing = "No queue_primary is set" if name is None else f"There is no queue {name!r}"
    files = ", ".join(dict.fromkeys(queue.entry.file for queue in seen))
    raise NoSuchQueue(f"{missing} in {files}.{near} The queues are: {', '.join(names)}.", spellings)


def all_queues(config: PathLike | None, *, required: bool = False) -> list[Queue]:
    """All but those that an earlier one of the same name hides."""
    found: dict[str, Queue] = {}
    for queues in _each_place(config):
        for queue in queues:
            found.setdefault(queue.full_name, queue)
    if required and not found:
        raise _no_files()
    return list(found.values())


def _each_place(config: PathLike | None) -> Iterator[list[Queue]]:
    if config is not None:
        yield _read_named(os.fspath(config), "config")
        return
    for path in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        yield _read_named(path, f"${VARIABLE}")
    home = os.path.abspath(os.path.expanduser("~/.queues"))
    for path in dict.fromkeys(filter(None, [_project_folder(), home, os.path.expandvars(SITE_FOLDER)])):
        if queues := _read_folder(LocalFolder(path)):
            yield queues


def _no_files() -> NoSuchQueue:
    places = f"${VARIABLE}, .queues in this folder or above, ~/.queues and {SITE_FOLDER}"
    return NoSuchQueue(f"No {' or '.join(FILE_NAMES)} was found. Looked in {places}.")


def _read_named(given: str, origin: str) -> list[Queue]:
    path = os.path.abspath(os.path.expanduser(given))
    if os.path.isdir(path):
        if queues := _read_folder(LocalFolder(path)):
            return queues
        raise ValueError(f"{origin} names the folder {path}, which has no {' or '.join(FILE_NAMES)}.")
    parent, name = os.path.split(path)
    if queues := read_queues(LocalFolder(parent), [name]):
        return queues
    raise ValueError(f"{origin} names {path}, which does not exist.{near_file(LocalFolder(parent), name)}")


def _read_folder(folder: LocalFolder) -> list[Queue] | None:
    if queues := read_queues(folder):
        return queues
    for name in folder.names():
        if name.lower().endswith((".yaml", ".yml")) and (meant := slip_for(name.lower(), FILE_NAMES)):
            raise ValueError(f"{folder.label(name)} is not read under that name. Rename it to {meant}.")
    return None


def _project_folder() -> str | None:
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return None
    for folder in (parent / ".queues" for parent in (here, *here.parents)):
        if not os.path.isdir(folder):
            continue
        # A queue file runs commands, and anyone can make a folder in /tmp or a shared scratch space.
        if sys.platform == "win32" or {folder.stat().st_uid, folder.lstat().st_uid} <= {0, os.getuid()}:
            return str(folder)
        warnings.warn(f"{folder} is skipped: it is another user's. To trust it, name it in ${VARIABLE}.", stacklevel=1)
    return None
