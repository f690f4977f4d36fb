"""queue.yaml and clusters.yaml: which queues there are. What each one says is checked when it is used."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from managers.queues.folders import Folder, near_file
from managers.queues.values import Value, slip_for, suggestion

FILE_NAMES = ("queue.yaml", "clusters.yaml")
"""If a folder has both, the first is used, as in pysqa."""
_STRUCTURE = ("queue_type", "queue_primary", "queues")


@dataclass(frozen=True)
class Queue:
    name: str
    kind: Value
    """The file's `queue_type`."""
    layers: tuple[Mapping[str, Value], Mapping[str, Value]]
    """The settings at the top of its file, and its own."""
    entry: Value
    folder: Folder
    """What the name of its template is relative to."""
    cluster: str = ""
    """Its file's name in clusters.yaml."""
    primary: bool = False
    """Whether it is its file's default queue."""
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
    """Among the queues of one folder. A bare name means the primary cluster's queue, if that has one."""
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
