"""All that clients and the coordinator say to each other. In one process these are passed as they are.

A *request* may be asked, for an answer, or told. An *event* is only told. Fields are what a message may hold.
"""

from typing import get_args

from workers.protocol.requests.base import *
from workers.protocol.requests.calls import *
from workers.protocol.requests.cluster import *
from workers.protocol.requests.files import *
from workers.protocol.requests.named import *
from workers.protocol.requests.snapshots import *
from workers.protocol.requests.values import *
from workers.protocol.requests.watching import *

CallEvent = CallStarted | CallReturned | CallPrinted | CallShortened | CallSaved | CallRead | CallFinished | CallFailed
ForTheDriver = (
    FindModule
    | ModulesAhead
    | TookModule
    | ImportsFailed
    | InstalledVersions
    | VersionsUnlike
    | EditableProjects
    | IncludedPart
    | CompiledFile
    | StateParts
    | LargeValue
    | Variable
    | MappedFile
    | SourceOf
)

CALL_EVENTS, FOR_THE_DRIVER = frozenset(get_args(CallEvent)), frozenset(get_args(ForTheDriver))
ABOUT_NAMED_WORK = frozenset(
    {MapNames, OpenMap, JoinMap, ReadMap, ReadValues, CancelMap, RunAgain, Decide, Collect}
    | {SavedNames, SaveHandle, SaveOutcome, SaveCall, SaveStage, LoadSaved, AwaitSaved, Unsave}
)
REPEATABLE = FOR_THE_DRIVER | {Members, Capacity, Breadth, Describe, Fetch, Locate, SaveCheckpoint, RanInline}
REPEATABLE |= {NextSource, FetchPiece, OpenFiles, TellReads, ReadsOfKept, Deliver, Collect}
"""The requests that it does no harm to ask twice."""
