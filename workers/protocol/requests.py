"""All that clients and the coordinator say to each other. In one process these are passed as they are.

A *request* may be asked, for an answer, or told. An *event* is only told. Fields are what a message may hold.
"""

import operator
from typing import Any, NamedTuple, Protocol, Self, dataclass_transform, get_args

from workers.protocol.calls import CallSpec, Target
from workers.protocol.parcel import Payload, Ref

CallKey = Any
"""A number that the call's client chose. A client in the coordinator's process may give the `Call` itself."""
_KINDS: list[type["Request"]] = []


@dataclass_transform()
class Request(tuple[Any, ...]):
    """Like a NamedTuple whose fields are given by position. So many real ones would slow every worker's start."""

    def __init_subclass__(cls) -> None:
        cls.__match_args__ = tuple(cls.__annotations__)  # type: ignore[attr-defined, misc]
        for index, name in enumerate(cls.__annotations__):
            setattr(cls, name, property(operator.itemgetter(index)))
        _KINDS.append(cls)

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


# From any client to the coordinator: the cluster
class Members(Request):
    target: Target


class Capacity(Request):
    """How many serve it, and how long a batch should run."""

    target: Target


class Breadth(Request):
    """How many could, with those that are coming or that a backlog would bring."""

    target: Target


class Describe(Request):
    worker: int


class LastOutput(Request):
    worker: int


class RouteOf(Request):
    worker: int


class InterruptWorkers(Request):
    """All, if there are none."""

    workers: list[int]


# Calls
class MarkOrigin(Request):
    """From a runner that holds a call back. Answers with a ref, which goes last among those of the call's arguments."""


class Submit(Request):
    """Answers with one of the four below."""

    key: int
    spec: CallSpec


QUEUED, RUN_INLINE, RUN_ON_THREAD, OFFERED = range(4)
"""An offered call is queued, but a thread that waits for it may `Withdraw` it and run it inline."""


class RanInline(Request):
    """A batch has ended that the asker was told to run."""

    key: int


class Withdraw(Request):
    """Answers whether it had not been sent."""

    key: CallKey


class Interrupt(Request):
    key: CallKey


class SaveCheckpoint(Request):
    ticket: int
    item: int
    payload: Payload


class Waiting(Request):
    """A worker's main thread, or the driver's thread that runs the call `within`, is blocked. With no keys: no more."""

    keys: list[CallKey]
    needs_all: bool
    within: int | None


class CanProgress(Request):
    """Answers whether any call of `remote_do` can get further by itself, or None if all have ended.

    That is the asker's own, and those that workers have made for it. See `workers.coordinator.progress`.
    """

    own: list[tuple[CallKey, Target]]
    """As from `ListBackground`."""
    group: str | None
    """Only the calls that may need this group count."""
    script_only_waits: bool
    """Whether the calls to id 1 are all waiting."""


class CountBackground(Request):
    """From a runner: a call of its `remote_do` has begun, or ended."""

    change: int


class ListBackground(Request):
    """To a runner. For each unfinished call of its `remote_do`: the key of what it needs next, and its target."""


class Hurry(Request):
    """The workers of this group, or all, are to get no time for slow exit handlers."""

    group: str | None


# From the ranks of a gang
class Meet(Request):
    """Answers, once every rank has asked, with the asker's rank and the value of each."""

    value: Any


class RankRaised(Request):
    """Said before the rank cleans up, which may make the others fail too, or never end."""

    outcome: int
    error: Payload
    lost_a_peer: bool


# Handles and channels
class Release(Request):
    key: int
    received: int
    sent: int


class Dropped(Request):
    """The driver's own handle is gone, so its copies among a worker's globals are stale."""

    ref: Ref


class Share(Request):
    payload: Payload


class Fetch(Request):
    ref: Ref


class Locate(Request):
    """Answers with None, None and the payload. For a large one: this host's copy or None, and its `outline`."""

    ref: Ref


class NoteCopy(Request):
    ref: Ref
    location: Any
    is_whole: bool


class NextSource(Request):
    """Answers with a `transfers.Source` for this shared value, or with None if it is to come from the coordinator."""

    ref: Ref


class FetchPiece(Request):
    ref: Ref
    start: int
    end: int


class TransferEnded(Request):
    ticket: str
    ending: int


class Keep(Request):
    pass


class MakeKept(Request):
    """Answers whether the asker is to run it itself."""

    ref: Ref
    spec: CallSpec


class SettleKept(Request):
    ref: Ref
    outcome: int
    payload: Payload


class FetchKept(Request):
    ref: Ref
    on_main_thread: bool
    within: int | None


class OpenChannel(Request):
    capacity: int


class Put(Request):
    ref: Ref
    item: Payload
    timeout: float | None
    on_main_thread: bool
    within: int | None


class Take(Request):
    ref: Ref
    remove: bool
    timeout: float | None
    on_main_thread: bool
    within: int | None


class Restore(Request):
    ref: Ref
    item: Payload


class CloseChannel(Request):
    ref: Ref


# Watching
class ShowStacks(Request):
    """Answers with a `views.Stack` for each. All, if there are none."""

    workers: list[int]


class ShowOverview(Request):
    """Answers with a `views.Overview`, which lists the workers that serve the target."""

    target: Target


class ShowUsage(Request):
    """Answers with a `usage.Usage`."""


class MapProgress(Request):
    key: int
    name: str
    done: int
    failed: int
    total: int | None
    rate: float
    unrun: int
    """Items since the last word that were in an answered batch, but did not run."""
    has_ended: bool


class ItemFailed(Request):
    name: str
    item: int
    worker: int | None
    text: str


class OpenDebugger(Request):
    """Answers, when it is the asker's turn, whether there is a terminal. The coordinator asks the driver the same."""

    why: str


class Prompt(Request):
    """Answers with the user's line, or None if there will be none. Also passed on to the driver."""

    text: str


class CloseDebugger(Request):
    """Also passed on to the driver."""

    last_text: str
    has_quit: bool


class SourceOf(Request):
    file: str


class GiveStack(Request):
    """To a runner."""


class LastUsage(Request):
    """To the driver, as the cluster closes."""

    usage: Any


# From the driver alone
class OpenGroup(Request):
    """Answers with its name, and whether it is new. If it has a title, the user's name for it, it may not be."""

    manager: Any
    connect_timeout: float
    title: str | None
    likeness: bytes
    """Equal for managers that were made alike."""


class StartGroup(Request):
    group: str
    min_workers: int | None
    timeout: float | None


class AwaitWorkers(Request):
    group: str
    wanted: int | None
    timeout: float | None


class Scale(Request):
    group: str
    size: int


class Adapt(Request):
    group: str
    minimum: int
    maximum: int
    idle: float


class Preempt(Request):
    group: str
    workers: list[int]
    grace: float


class CloseGroup(Request):
    group: str


class ReleaseGroup(Request):
    """The user no longer has it."""

    group: str


class RemoveWorkers(Request):
    workers: list[int]


class Everywhere(Request):
    """Answers with (worker, outcome, payload) for each worker that stayed."""

    spec: CallSpec


class Shutdown(Request):
    pass


# Named maps, and `cluster.saved`
class MapNames(Request):
    pass


class OpenMap(Request):
    """Answers with its id and its present `MapWork`, or with None."""

    name: str


class JoinMap(Request):
    """Goes on with its present run, or begins another. Answers with the map's id.

    The answer is None if the run needs `refs` and there are none, or if the present one is no longer `seen`.
    """

    name: str
    work: Any
    policy: Any
    refs: list[Ref]
    entries: Payload
    """For its store."""
    seen: bytes | None
    read_up_to: Any
    """The script's cursor, if what the present run is computing holds for the new one too."""


class ReadMap(Request):
    """Answers with a `MapStatus`, once there is news or after `patience` seconds."""

    name: str
    map_id: str
    cursor: Any
    decides: bool
    patience: float
    with_details: bool


class ReadValues(Request):
    """Answers with a bundle, in which a damaged value is empty."""

    name: str
    map_id: str
    places: Payload


class CancelMap(Request):
    name: str
    map_id: str


class RunAgain(Request):
    name: str
    map_id: str
    items: Payload
    """With the places of any damaged values."""


class Decide(Request):
    name: str
    map_id: str
    item: int
    verdict: int
    value: Payload


class SavedNames(Request):
    only: str | None


class SaveHandle(Request):
    name: str
    payload: Payload


class SaveOutcome(Request):
    name: str
    outcome: int
    payload: Payload
    worker: int | None


class SaveCall(Request):
    """Answers with the entry's token, or with None if the coordinator no longer has that call."""

    name: str
    key: int


class SaveStage(Request):
    """A call whose arguments have gaps for other entries. With no function, it is another name for its one input."""

    name: str
    spec: CallSpec
    inputs: list[tuple[str, Any]]
    """Each with its token."""


class LoadSaved(Request):
    """Answers with its kind, and what a client needs to make it again."""

    name: str


class AwaitSaved(Request):
    name: str


class Unsave(Request):
    name: str


# Between a named cluster and its clients
class Attach(Request):
    """Makes a client of an onlooker. Answers with a `deposits.Greeting`."""

    lease: float | None
    process: str
    """What to call the script in a message."""


class Deposit(Request):
    """A snapshot, for workers to fetch when this client has gone. Answers with the parts that are still missing."""

    needs: list[tuple[int, list[int]]]
    """Each part with those that it refers to. The first is the snapshot itself."""
    parts: list[tuple[int, Payload]]


# To the driver, from the coordinator or through it
class FindModule(Request):
    name: str


class ModulesAhead(Request):
    """What the asker may import after this module, but for those that it has. See `workers.shipping.foresight`."""

    name: str
    has: list[str]


class TookModule(Request):
    """It imports one of those, which counts as a `FindModule`."""

    name: str


class ImportsFailed(Request):
    names: list[str]


class InstalledVersions(Request):
    names: list[str]


class Included(Request):
    """The coordinator fills the group in."""

    part: str
    group: str


class CompiledFile(Request):
    name: str


class StateParts(Request):
    """Answers with the first, and with those of the others that are small enough together."""

    numbers: list[int]


class LargeValue(Request):
    """Answers with the pickled entry of one that the call's snapshot lacks, as it is now."""

    home: bytes


class Variable(Request):
    """Answers with a tuple of its value when the script began, or with None if the script has left."""

    name: str


class MappedFile(Request):
    path: str
    inode: int
    start: int
    size: int


class CheckIncludes(Request):
    """Answers with what is wrong, or nothing."""

    group: str
    entries: tuple[str, ...]


class DescribeScript(Request):
    """Answers with sys.path, the standard names it shadows, its folder and checksums of its variables."""

    group: str


# From the coordinator to any client
class Give(Request):
    key: int


class OfferShared(Request):
    """To a runner. The terms are a ticket, TLS credentials, and whether the reader is on the same host."""

    key: int
    terms: tuple[str, Any, bool]


class OfferKept(Request):
    """Likewise. A small value comes in the answer."""

    key: int
    terms: tuple[str, Any, bool]


class EndOffer(Request):
    ticket: str


class MayUse(Request):
    """Answers: holds one of these channels, has one thread, and that is blocked."""

    keys: list[int]


class BlockerOf(Request):
    """The call for this kept value waits for futures. Answers with the key of a call that it needs, or None."""

    key: int


class HoldState(Request):
    """To the driver: keep the state with this number until `key` is forgotten."""

    key: int
    number: int


class Forget(Request):
    key: int


class TakenOver(Request):
    """To a runner: nothing that it has asked so far will be answered."""

    generation: int


class CaughtUp(Request):
    """The runner's reply. What it sends from here on is meant for the heir."""

    generation: int


# Events for the driver
class RunCall(Request):
    key: int
    spec: CallSpec
    caller: Any


class Notice(Request):
    text: str


class WorkerJoined(Request):
    worker: int
    host: str


class WorkerListed(Request):
    worker: int
    group: str
    takes_work: bool


class WorkerLeft(Request):
    worker: int


class Output(Request):
    """Bytes, and reports."""

    worker: int
    descriptor: int
    pieces: list[Any]
    caller: Any


class GroupGone(Request):
    group: str


# Events about a call, for the client that made it, or from the driver about one that it runs
class CallStarted(Request):
    key: int
    worker: int


class CallReturned(Request):
    key: int


class CallPrinted(Request):
    key: int
    data: bytes


class CallShortened(Request):
    key: int
    keep: int


class CallSaved(Request):
    key: int
    item: int
    checkpoint: Payload


class CallFinished(Request):
    key: int
    outcome: int
    payload: Payload
    seconds: float


class CallFailed(Request):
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
    group: str  # by this name a snapshot lists its included files
    launched_in: tuple[Any, ...]  # the script's folder, and checksums of its variables
    fixed_variables: list[str]
    fixed_folder: bool
    hash_seed: str
    max_calls: int | None
    debug: bool


CallEvent = CallStarted | CallReturned | CallPrinted | CallShortened | CallSaved | CallFinished | CallFailed
ForTheDriver = (
    FindModule
    | ModulesAhead
    | TookModule
    | ImportsFailed
    | InstalledVersions
    | Included
    | CompiledFile
    | StateParts
    | LargeValue
    | Variable
    | MappedFile
    | SourceOf
)

_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
CALL_EVENTS, FOR_THE_DRIVER = frozenset(get_args(CallEvent)), frozenset(get_args(ForTheDriver))
ABOUT_NAMED_WORK = frozenset(
    {MapNames, OpenMap, JoinMap, ReadMap, ReadValues, CancelMap, RunAgain, Decide}
    | {SavedNames, SaveHandle, SaveOutcome, SaveCall, SaveStage, LoadSaved, AwaitSaved, Unsave}
)
REPEATABLE = FOR_THE_DRIVER | {Members, Capacity, Breadth, Describe, Fetch, Locate, SaveCheckpoint, RanInline}
REPEATABLE |= {NextSource, FetchPiece}
"""It does no harm to ask these twice."""


class Asker(Protocol):
    def ask(self, request: Request, /) -> Any: ...
    def tell(self, request: Request, /) -> None: ...


def number_of(request: Request) -> int:
    return _NUMBERS[type(request)]


def rebuild(number: int, fields: tuple[Any, ...]) -> Request:
    kind = _KINDS[number]
    return kind(
        *(
            CallSpec._make(field) if name == "spec" else field
            for name, field in zip(kind.__annotations__, fields, strict=True)
        )
    )
