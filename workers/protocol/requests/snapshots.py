"""Requests to the driver, from the coordinator or through it, about the script's code and state."""

from workers.protocol.requests.base import Request


class FindModule(Request):
    name: str


class ModulesAhead(Request):
    """Answers with the modules that the asker may import after this one, but for those that it has.

    See `workers.snapshot.prefetch`.
    """

    name: str
    has: list[str]


class TookModule(Request):
    """Says that the asker imports a module from `ModulesAhead`, which counts as a `FindModule`."""

    name: str


class ImportsFailed(Request):
    names: list[str]


class InstalledVersions(Request):
    names: list[str]


class VersionsUnlike(Request):
    """Takes a worker's versions by package. Answers for each module of those that differ: its package and version."""

    versions: dict[str, str]


class EditableProjects(Request):
    """Answers with the metadata of each editable project, as files by name."""


class IncludedPart(Request):
    """Asks for a part of what a group includes. The coordinator fills the group in."""

    part: str
    group: str


class CompiledFile(Request):
    name: str


class StateParts(Request):
    """Answers with the first of these snapshot parts, and with those of the others that are small enough together."""

    numbers: list[int]


class LargeValue(Request):
    """Answers with the pickled entry of a large value that the call's snapshot lacks, as it is now."""

    home: bytes


class Variable(Request):
    """Answers with a tuple of an environment variable's value when the script began, or None if the script has left."""

    name: str


class MappedFile(Request):
    path: str
    inode: int
    start: int
    size: int


class CheckIncludes(Request):
    """Answers with what is wrong with a group's `include`, or nothing."""

    group: str
    entries: tuple[str, ...]


class DescribeScript(Request):
    """Answers with sys.path, the standard names it shadows, its folder and checksums of its variables."""

    group: str
