"""Queue files: where they are looked for, and which queues queue.yaml and clusters.yaml have."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from managers.base import PathLike
from managers.queues.folders import Folder, LocalFolder, near_file
from managers.queues.values import Value, slip_for, suggestion

# queue.yaml and clusters.yaml: which queues there are. What each one says is checked when it is used.

FILE_NAMES = ("queue.yaml", "clusters.yaml")
"""The names of queue files. If a folder has both, the first is used, as in pysqa."""
_STRUCTURE = ("queue_type", "queue_primary", "queues")


@dataclass(frozen=True)
class Queue:
    name: str
    kind: Value
    """The file's `queue_type`."""
    layers: tuple[Mapping[str, Value], Mapping[str, Value]]
    """The settings at the top of the queue's file, and the queue's own."""
    entry: Value
    folder: Folder
    """The folder to which the name of the queue's template is relative."""
    cluster: str = ""
    """The name that clusters.yaml gives to the queue's file."""
    primary: bool = False
    """Whether this is the default queue of its file."""
    in_primary_cluster: bool = True

    @property
    def full_name(self) -> str:
        return f"{self.cluster}/{self.name}" if self.cluster else self.name

    @property
    def type(self) -> str:
        return self.kind.text().upper()

    @property
    def settings(self) -> dict[str, Value]:
        return {**self.layers[0], **self.layers[1]}

    def setting(self, key: str) -> Value | None:
        value = self.settings.get(key)
        return None if value is None or value.is_null else value


def read_queues(folder: Folder, file_names: Iterable[str] = FILE_NAMES) -> list[Queue] | None:
    """The queues in the first of these files that exists. None if none does."""
    for name in file_names:
        if (text := folder.read(name)) is not None:
            document = Value.parse(text, folder.label(name))
            top = document.settings()
            lists_clusters = name == "clusters.yaml" or "cluster_primary" in top or top.keys() == {"cluster"}
            return _of_clusters(document, folder) if lists_clusters else _of_file(document, folder)
    return None


def pick(queues: list[Queue], name: str | None) -> Queue | None:
    """The queue of this name among those of one folder. A bare name means the primary cluster's, if that has one."""
    if name is None:
        return next((queue for queue in queues if queue.primary and queue.in_primary_cluster), None)
    exact = [queue for queue in queues if name in (queue.name, queue.full_name)]
    named = exact or [queue for queue in queues if name.lower() in (queue.name.lower(), queue.full_name.lower())]
    named = [queue for queue in named if queue.in_primary_cluster] or named
    if len(named) > 1:
        choices = " or ".join(repr(queue.full_name) for queue in named)
        raise ValueError(f"{name!r} could be {choices}. Name one, or make its cluster the cluster_primary.")
    return named[0] if named else None


def _of_file(document: Value, folder: Folder) -> list[Queue]:
    top = _top(document, required=("queue_type", "queues"), optional="queue_primary")
    entries = top["queues"].entries()
    primary = _primary(top.get("queue_primary"), entries, "queue")
    shared = {key: value for key, value in top.items() if key not in _STRUCTURE and not _is_anchor_holder(key)}
    kind, queues = top["queue_type"], []
    modules = shared.pop("cluster", None) if kind.text().upper() == "GENT" else None
    for name, entry in entries.items():
        queue = Queue(name, kind, (shared, entry.settings()), entry, folder, primary=name == primary)
        if modules and (cluster := queue.setting("cluster")):
            _choose(cluster, [item.text() for item in modules.items()], "cluster")
        queues.append(queue)
    return queues


def _of_clusters(document: Value, folder: Folder) -> list[Queue]:
    top = _top(document, required=("cluster",), optional="cluster_primary")
    files = top["cluster"].entries()
    primary = _primary(top.get("cluster_primary"), files, "cluster")
    queues = []
    for cluster, file in files.items():
        if (text := folder.read(file.text())) is None:
            raise file.mistake(f"there is no file {folder.label(file.text())}.{near_file(folder, file.text())}")
        found = _of_file(Value.parse(text, folder.label(file.text())), folder)
        queues += [replace(queue, cluster=cluster, in_primary_cluster=cluster == primary) for queue in found]
    return queues


def _top(document: Value, required: tuple[str, ...], optional: str) -> dict[str, Value]:
    top = document.settings()
    for key, value in top.items():
        if meant := slip_for(key, {*required, optional} - top.keys()):
            raise value.mistake(f"unknown key. Did you mean {meant!r}?")
    for key in required:
        if key not in top:
            raise document.mistake(f"the key {key!r} is missing.")
        if top[key].is_null or not top[key].node.value:
            raise top[key].mistake("nothing is given. What belongs to it must be indented further.")
    return top


def _primary(given: Value | None, entries: Mapping[str, Value], noun: str) -> str | None:
    if given is None or given.is_null:
        return next(iter(entries)) if len(entries) == 1 else None
    return _choose(given, list(entries), noun)


def _choose(given: Value, names: list[str], noun: str) -> str:
    wanted = given.text()
    for name in sorted(names, key=lambda name: name != wanted):
        if name.lower() == wanted.lower():
            return name
    raise given.mistake(f"there is no {noun} {wanted!r}.{suggestion(wanted, names)} There are: {', '.join(names)}.")


def _is_anchor_holder(key: str) -> bool:
    return key.startswith((".", "_", "x_"))


# Where queue files are looked for.

VARIABLE = "WORKERS_QUEUES"
SITE_FOLDER = r"%ProgramData%\hpc-workers\queues" if sys.platform == "win32" else "/etc/hpc-workers/queues"


class NoSuchQueue(ValueError):
    """The files are in order, but the name is not in them."""

    def __init__(self, text: str, names: Sequence[str] = ()) -> None:
        super().__init__(text)
        self.names = names


def find_queue(name: str | None, config: PathLike | None) -> Queue:
    """The queue of this name, from the first place that has it. Later places are not read."""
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
    """All queues, but for those that an earlier one of the same name hides."""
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
