"""All that clients and the coordinator say to each other. In one process these are passed as they are.

A *request* may be asked, for an answer, or told. An *event* is only told. Fields are what a message may hold.
"""

from typing import Any, NamedTuple, Protocol, get_args

from workers.protocol.calls import CallSpec, Target
from workers.protocol.parcel import Payload, Ref

CallKey = Any
"""A number that the call's client chose. A client in the coordinator's process may give the `Call` itself."""


# From any client to the coordinator: the cluster
class Members(NamedTuple):
    target: Target


class Capacity(NamedTuple):
    """How many serve it, and how long a batch should run."""

    target: Target


class Breadth(NamedTuple):
    """How many could, with those that are coming or that a backlog would bring."""

    target: Target


class Describe(NamedTuple):
    worker: int


class LastOutput(NamedTuple):
    worker: int


class RouteOf(NamedTuple):
    worker: int


class InterruptWorkers(NamedTuple):
    """All, if there are none."""

    workers: list[int]


# Calls
class Submit(NamedTuple):
    """Answers with one of the three below."""

    key: int
    spec: CallSpec


QUEUED, RUN_INLINE, RUN_ON_THREAD = range(3)


class RanInline(NamedTuple):
    """A batch has ended that the asker was told to run."""

    key: int


class Withdraw(NamedTuple):
    """Answers whether it had not been sent."""

    key: CallKey


class Interrupt(NamedTuple):
    key: CallKey


class SaveCheckpoint(NamedTuple):
    ticket: int
    item: int
    payload: Payload


class Waiting(NamedTuple):
    """A worker's main thread, or the driver's thread that runs the call `within`, is blocked. With no keys: no more."""

    keys: list[CallKey]
    needs_all: bool = False
    within: int | None = None


# Handles and channels
class Release(NamedTuple):
    key: int
    received: int
    sent: int


class Dropped(NamedTuple):
    """The driver's own handle is gone, so its copies among a worker's globals are stale."""

    ref: Ref


class Share(NamedTuple):
    payload: Payload


class Fetch(NamedTuple):
    ref: Ref


class Locate(NamedTuple):
    """Like Fetch, but says whether to map the value, and from where on this host."""

    ref: Ref


class NoteCopy(NamedTuple):
    ref: Ref
    location: Any


class Keep(NamedTuple):
    pass


class MakeKept(NamedTuple):
    """Answers whether the asker is to run it itself."""

    ref: Ref
    spec: CallSpec


class SettleKept(NamedTuple):
    ref: Ref
    outcome: int
    payload: Payload


class FetchKept(NamedTuple):
    ref: Ref
    on_main_thread: bool
    within: int | None


class OpenChannel(NamedTuple):
    capacity: int


class Put(NamedTuple):
    ref: Ref
    item: Payload
    timeout: float | None
    on_main_thread: bool


class Take(NamedTuple):
    ref: Ref
    remove: bool
    timeout: float | None
    on_main_thread: bool


class Restore(NamedTuple):
    ref: Ref
    item: Payload


class CloseChannel(NamedTuple):
    ref: Ref


# From the driver alone
class OpenGroup(NamedTuple):
    """Answers with its name."""

    manager: Any
    connect_timeout: float


class StartGroup(NamedTuple):
    group: str
    min_workers: int | None
    timeout: float | None


class AwaitWorkers(NamedTuple):
    group: str
    wanted: int | None
    timeout: float | None


class Scale(NamedTuple):
    group: str
    size: int


class Adapt(NamedTuple):
    group: str
    minimum: int
    maximum: int
    idle: float


class Preempt(NamedTuple):
    group: str
    workers: list[int]
    grace: float


class CloseGroup(NamedTuple):
    group: str


class ReleaseGroup(NamedTuple):
    """The user no longer has it."""

    group: str


class RemoveWorkers(NamedTuple):
    workers: list[int]


class Everywhere(NamedTuple):
    """Answers with (worker, outcome, payload) for each worker that stayed."""

    spec: CallSpec


class RunFirst(NamedTuple):
    """On the runners that there are now, before further work."""

    spec: CallSpec


class Shutdown(NamedTuple):
    pass


# To the driver, from the coordinator or through it
class FindModule(NamedTuple):
    name: str


class ImportsFailed(NamedTuple):
    names: list[str]


class InstalledVersions(NamedTuple):
    names: list[str]


class Included(NamedTuple):
    """The coordinator fills the group in."""

    part: str
    group: str = ""


class StatePart(NamedTuple):
    number: int


class MappedFile(NamedTuple):
    path: str
    inode: int
    start: int
    size: int


class CheckIncludes(NamedTuple):
    """Answers with what is wrong, or nothing."""

    group: str
    entries: tuple[str, ...]


class DescribeScript(NamedTuple):
    """Answers with sys.path, the standard names it shadows, and its state."""

    group: str


# From the coordinator to any client
class Give(NamedTuple):
    key: int


class MayUse(NamedTuple):
    """Answers: holds one of these channels, has one thread, and that is blocked."""

    keys: list[int]


class Forget(NamedTuple):
    key: int


# Events for the driver
class RunCall(NamedTuple):
    key: int
    spec: CallSpec
    caller: Any


class Notice(NamedTuple):
    text: str


class WorkerJoined(NamedTuple):
    worker: int
    host: str


class WorkerListed(NamedTuple):
    worker: int
    group: str
    takes_work: bool


class WorkerLeft(NamedTuple):
    worker: int


class Output(NamedTuple):
    """Bytes, and reports."""

    worker: int
    descriptor: int
    pieces: list[Any]
    caller: Any


class GroupGone(NamedTuple):
    group: str


# Events about a call, for the client that made it, or from the driver about one that it runs
class CallStarted(NamedTuple):
    key: int
    worker: int


class CallReturned(NamedTuple):
    key: int


class CallPrinted(NamedTuple):
    key: int
    data: bytes


class CallShortened(NamedTuple):
    key: int
    keep: int


class CallSaved(NamedTuple):
    key: int
    item: int
    checkpoint: Payload


class CallFinished(NamedTuple):
    key: int
    outcome: int
    payload: Payload
    seconds: float


class CallFailed(NamedTuple):
    key: int
    error: Payload
    fault: int
    item: int


class RunnerSettings(NamedTuple):
    """The argument of every runner's first call."""

    worker: int
    is_first_runner: bool
    search_path: list[str] | None  # the driver's, for a worker that shares its installation
    shadowed: list[str]  # names of the standard library that the project may use for modules of its own
    has_includes: bool
    direct_line: tuple[bytes, int] | None  # where a coordinator on the same machine listens, and its process id
    state: bytes | int  # the driver's at the launch, which the worker's own surroundings stand for
    fixed_variables: list[str]
    fixed_folder: bool
    hash_seed: str


CallEvent = CallStarted | CallReturned | CallPrinted | CallShortened | CallSaved | CallFinished | CallFailed
ForTheDriver = FindModule | ImportsFailed | InstalledVersions | Included | StatePart | MappedFile
Request = tuple[Any, ...]

_KINDS: list[Any] = [
    one for one in list(globals().values()) if getattr(one, "__module__", "") == __name__ and isinstance(one, type)
]
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_WITH_SPEC = {kind for kind in _KINDS if "spec" in kind._fields}
CALL_EVENTS, FOR_THE_DRIVER = frozenset(get_args(CallEvent)), frozenset(get_args(ForTheDriver))


class Asker(Protocol):
    def ask(self, request: Request, /) -> Any: ...
    def tell(self, request: Request, /) -> None: ...


def number_of(request: Request) -> int:
    return _NUMBERS[type(request)]


def rebuild(number: int, fields: tuple[Any, ...]) -> Request:
    request: Any = _KINDS[number]._make(fields)
    return request._replace(spec=CallSpec._make(request.spec)) if type(request) in _WITH_SPEC else request  # type: ignore[no-any-return]
