"""What is stored in a registry, and where. docs/api.md describes it: within a version, only add to it."""

import contextlib
import dataclasses
import errno
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from workers.errors import WorkersError
from workers.protocol.parcel import Parcel, Payload
from workers.store.records import Damaged, Reader

VERSION = 2
"""The latest version of the layout. A registry is of version 1 until one of its jobs gets a second generation."""
FILE_DELAY = 65.0
"""How long a file may take to show on another host. NFS caches a folder's listing for a minute."""
BEAT = 30.0
"""How often a running job notes that it lives."""

WORK_FILE, EVIDENCE_FILE = "work.records", "evidence.records"
WATCH = "watch"
"""The label of the record in EVIDENCE_FILE that a node needs to trace items."""

TRACE = "trace "
"""The prefix of the name of a fact that holds a trace. The trace's id follows it."""

NOTICE = "notice "
"""The prefix of the name of a fact that is a notice for the user."""

RETRY = "retry "
"""The prefix of the name of a fact that says that an item failed and was retried."""

# Exit codes of a job. managers/script.py has more.
ITEMS_FAILED = 3
RUN_AGAIN = 75
DISK_FULL = 94
NO_REGISTRY = 95

T = TypeVar("T")


@dataclass(frozen=True)
class Spec:
    """job.json: the work. A submission that brings new code has its own, for the same items."""

    kind: Literal["call", "map", "command"]
    title: str
    count: int
    chunk_size: int
    """How many items are pickled together, and at first run together."""
    function_digest: str
    """The function's digest. Only a release that kept no evidence wrote one."""
    arguments_digest: str
    python: str
    code: dict[str, Any]
    """Paths within the registry: `library`, and if there are any, `project` and `data`. And `executable` data files."""
    after: list[str]
    seed: int | None
    max_running: int | None
    successors: int
    created: float
    uses: dict[str, str] = dataclasses.field(default_factory=dict)
    """A digest of each function and value that the work reaches by name."""
    hash_seed: str | None = None
    timeout: float | None = None
    retries: int = 0
    parameters: list[str] | None = None
    """The names of the function's positional parameters."""
    script: str | None = None
    """The file of `__main__`. A notebook has none."""
    folders: list[str] = dataclasses.field(default_factory=list)
    """Where the script found the project's modules."""
    revision: int = 1
    """Which version of the job's code this is, from 1."""
    reads: list[str] = dataclasses.field(default_factory=list)
    """The jobs of this registry that the work holds, as an argument or a global, to take their results."""
    generation: int = 0
    """The submission that brought these items. 0 for the job's first."""
    taken: list[list[int]] = dataclasses.field(default_factory=list)
    """Runs of items that an earlier submission has: the first here, that submission, the first there, and how many."""
    accepted: list[str] = dataclasses.field(default_factory=list)
    """The tokens of the out-of-date results that `stale="keep"` has accepted."""
    has_folders: bool = False


@dataclass(frozen=True)
class Plan:
    """plan.json: one submission. It is written before the scheduler is asked."""

    name: str
    """The scheduler's name for it, which is unique."""
    elements: list[list[list[int]]]
    """For each element of the array, its items as ranges."""
    successors: int
    anew: bool
    """Whether it replaces even the results that exist."""
    system: str
    cluster: str
    """The cluster's identity, which is equal for jobs that one query covers."""
    requeue_command: list[str] | None
    warning_command: list[str] | None
    cwd: str
    executable: str
    submitter: list[Any]
    created: float
    fixed_variables: list[str] = dataclasses.field(default_factory=list)
    """The names in the manager's `env`."""
    fixed_folder: bool = False
    max_calls: int | None = None
    code_of: int = 0
    """The submission that brought the code that this one runs. 0 for the job's first code."""

    @property
    def local(self) -> bool:
        return self.system == "local"

    @property
    def names(self) -> list[str]:
        """The scheduler's names for the submission and then for its successors."""
        return [self.name, *(f"{self.name}-{number + 1}" for number in range(self.successors))]

    def local_ids(self) -> list[str]:
        job = f"local-{self.name.rpartition('-')[2]}"
        return [job] if len(self.elements) == 1 else [f"{job}_{number}" for number in range(len(self.elements))]

    def items(self, element: int) -> list[int]:
        return [item for start, stop in self.elements[element] for item in range(start, stop)]


class Outcome(NamedTuple):
    """How an item ended: the label of a record in a .states file."""

    item: int
    state: str
    seconds: float
    peak_memory: int | None
    log_end: int
    message: str = ""
    value: Sequence[int] | None = None
    """The offset, size and checksum of its value or exception, in the .values file of the same name."""
    trace: bytes = b""
    """The id of the item's trace."""


def exit_code_for(error: BaseException) -> int:
    """The exit code for an error in using the registry. It has to tell the cause, as the log may be unwritable too."""
    codes = {getattr(one, "errno", None) for one in (error, error.__cause__, error.__context__)}
    return DISK_FULL if codes & {errno.ENOSPC, errno.EDQUOT} else NO_REGISTRY


def log_line(text: str) -> None:
    """Write a line to the log, unbuffered: a buffer left over on a full disk would change Python's exit code."""
    with contextlib.suppress(OSError):
        os.write(2, f"hpc-workers: {text}\n".encode(errors="backslashreplace"))


def scheduler_name(name: str) -> str:
    """The name under which the scheduler lists a job.

    The job's own name comes first, since listings show only a name's start. The end makes it unique, and marks it ours.
    """
    own = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:50]
    return f"{'' if own[0].isalpha() else 'job_'}{own}.workers-job-{os.urandom(6).hex()}"


def job_folder(name: str) -> str:
    return f"jobs/{name}"


def inputs_folder(name: str) -> str:
    return f"files/{name}"


def outbox_folder(name: str) -> str:
    return f"{job_folder(name)}/outbox"


def file_store(root: str, name: str) -> tuple[str, str]:
    return f"{root}/{inputs_folder(name)}", f"{root}/{outbox_folder(name)}"


def code_folder(job: str, code_of: int) -> str:
    """Where job.json, work.records and the script's state are, for a plan's `code_of`."""
    return f"{job}/{code_of}" if code_of else job


def retry_fact(item: int, failures: int) -> dict[str, bool]:
    return {f"{RETRY}{item} {failures}": True}


def log_stem(submission: str) -> str:
    return f"{submission}/output"


def log_file(submission: str, element: int) -> str:
    return f"{log_stem(submission)}.{element}.log"


def checkpoint_file(job: str, item: int) -> str:
    return f"{job}/checkpoints/{item}.records"


def is_cancelled(submission: str) -> bool:
    """Whether the submission at this absolute path was cancelled or deleted."""
    return os.path.exists(f"{submission}/cancelled.json") or not os.path.exists(submission)


def as_ranges(items: Iterable[int]) -> list[list[int]]:
    runs = ([item for _, item in run] for _, run in itertools.groupby(enumerate(items), lambda pair: pair[1] - pair[0]))
    return [[run[0], run[-1] + 1] for run in runs]


def dumps_json(value: Any) -> bytes:
    return json.dumps(vars(value) if dataclasses.is_dataclass(value) else value).encode() + b"\n"


def loads_json(data: bytes | None, path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(data or b""))
    except (ValueError, TypeError):
        raise Damaged(f"{path} is {'missing' if data is None else 'damaged'}") from None


def parse(kind: type[T], data: bytes | None, path: str) -> T:
    """Parse a JSON file into a dataclass. Fields of a later release are ignored, and missing ones have defaults."""
    given = loads_json(data, path)
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    for field in fields:
        if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise Damaged(f"{path} is damaged: it lacks {field.name!r}")
    return kind(**{field.name: given[field.name] for field in fields if field.name in given})


def payload_records(label: object, payload: Payload) -> list[tuple[object, Any]]:
    """The records that store a payload: one for the pickle, and one for each of its large buffers."""
    if isinstance(payload, Parcel) and payload.refs:
        raise WorkersError("A handle or channel lives only as long as its cluster, so a detached job cannot use it.")
    return [(label, part) for part in ([payload] if isinstance(payload, bytes) else payload.parts)]


def load_payload(reader: Reader, label: object) -> Payload:
    parts = [memoryview(bytearray(reader.body(record))) for record in reader if record.label == label]
    if not parts or reader.damage:
        raise Damaged(f"{reader.name} is damaged")
    return Parcel(parts)


def reader_of(data: bytes, path: str) -> Reader:
    return Reader(io.BytesIO(data), path)
