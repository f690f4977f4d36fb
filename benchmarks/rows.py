"""What is compared, with whom, and the targets."""

from dataclasses import dataclass, field

PEERS = {
    "workers": "hpc-workers",
    "tls": "over TLS",
    "ssh": "over SSH",
    "attached": "attached",
    "pool": "Pool",
    "pipes": "bare pipes",
    "executor": "ProcessPoolExecutor",
    "loky": "loky",
    "dask": "Dask",
    "ray": "Ray",
    "julia": "Julia",
    "socket": "bare socket",
    "tls-socket": "bare TLS socket",
    "cat": "ssh host cat",
    "cli": "`workers map`",
    "hyperqueue": "HyperQueue",
    "parallel": "GNU parallel",
    "scp": "scp",
}
OURS = ("workers", "tls", "ssh")
_LIBRARIES = (*OURS, "pool", "executor", "loky", "dask", "ray", "julia")
_WITH_FLOORS = (*_LIBRARIES, "socket", "tls-socket", "cat")


@dataclass(frozen=True, eq=False)
class Case:
    """What one process does. It may give figures for several rows."""

    name: str
    size: int = 0
    quick_size: int = 0
    workers: int = 2
    peers: tuple[str, ...] = _LIBRARIES
    smaller: dict[str, int] = field(default_factory=dict)
    """Sizes for the peers that would need minutes."""

    def size_for(self, peer, quick):
        return self.quick_size if quick else self.smaller.get(peer, self.size)


@dataclass(frozen=True)
class Target:
    limit: float
    peer: str | None = None
    """Whose figure `limit` multiplies, if anyone's."""


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    case: Case
    target: Target | None = None
    more_is_better: bool = False
    rival: str | None = None
    """The fastest peer, where the target names another."""


_ROUND_TRIP = Case("round-trip", peers=_WITH_FLOORS)
_CALLS = Case("calls", 20_000, 100, smaller={"executor": 5000, "loky": 5000, "dask": 500, "ray": 2000, "julia": 5000})
_MAP = Case("map", 200_000, 100, smaller=_CALLS.smaller)
_UNEVEN = Case("uneven", 400, 40)
_ARRAY = Case("array", 256 << 20, 4 << 20, peers=_WITH_FLOORS)
_SHORT_MAPS = Case("short-maps", 1000, 5, peers=("workers", "tls", "pool"))
_EMCEE = Case("emcee", 30, 1, peers=_SHORT_MAPS.peers)
_GLOBAL = Case("global", 150, 5, peers=("workers", "tls", "pool", "executor"))
_STORED = Case("stored", 100_000, 100, peers=("workers",))
_SPREAD = Case("spread", 256 << 20, 4 << 20, peers=("tls",))
_KEPT = Case("kept", 256 << 20, 4 << 20, peers=("tls",))
_IMPORTS = Case("imports", 100, 5, peers=("tls",))
_COMMANDS = Case("commands", 5000, 20, peers=("workers", "cli", "hyperqueue", "parallel"), smaller={"parallel": 1000})
_FILE = Case("file", 512 << 20, 4 << 20, peers=("ssh", "scp"))
_PACKING = Case("packing", 200, 8, workers=16, peers=("workers",))
_IDLE = Case("idle")
_SIXTEEN = Case("script", workers=16, peers=tuple(peer for peer in _LIBRARIES if peer != "julia"))
_SLURM = Case("slurm", workers=8, peers=("workers", "dask"))

_ORDINARY = Case("ordinary", 100, 1, peers=("workers", "tls", "attached", "pipes", "pool"))
_GLOBALS = Case("globals", 100, 1, peers=("workers", "tls", "loky"))
ORDINARY_CASES = (_ORDINARY, _GLOBALS)

ROWS = [
    *(
        Row(name, title, "ms", case, Target(limit, case.peers[-1]))
        for name, title, case, limit in [
            ("burst", "3,000 calls of a function that uses a class and a dict", _ORDINARY, 0.5),
            ("in-turn", "500 of those, one at a time", _ORDINARY, 0.5),
            ("arguments", "1,000 calls that take and return a dataclass", _ORDINARY, 0.5),
            ("dataclasses", "map over 30,000 dataclasses, which returns them", _ORDINARY, 0.8),
            ("arrays", "map over 20,000 small arrays", _ORDINARY, 0.7),
            ("rows", "map over an array's 20,000 rows", _ORDINARY, 0.7),
            ("numbers", "map over 20,000 NumPy numbers, which returns dicts of them", _ORDINARY, 0.7),
            ("frames", "map over 500 DataFrames", _ORDINARY, 0.7),
            ("images", "map over 100 images of 1 MB, which returns them", _ORDINARY, 0.7),
            ("dicts", "map over 50,000 dicts", _ORDINARY, 0.7),
            ("prints", "map of 10,000 items that print", _ORDINARY, 0.7),
            ("raises", "300 calls that raise", _ORDINARY, 0.7),
            ("channel", "2,000 items through a channel, against multiprocessing.Queue", _ORDINARY, 5),
            ("large-dict", "40 calls that use a global dict of 100,000", _GLOBALS, 0.15),
            ("module-table", "40 calls that use such a dict in a module", _GLOBALS, 1),
            ("model", "40 calls that use a fitted random forest", _GLOBALS, 0.8),
        ]
    ),
    Row("round-trip", "no-op round trip", "µs", _ROUND_TRIP, Target(0.7, "pool"), rival="julia"),
    Row("round-trip-timeout", "the same, with `timeout=`", "µs", Case("round-trip-timeout", peers=OURS)),
    Row("calls", "20,000 single calls", "calls/s", _CALLS, Target(3, "pool"), True),
    Row("map", "map of 200,000 trivial items", "items/s", _MAP, Target(0.5, "pool"), True),
    Row("uneven", "map of 380 sleeps of 1 ms, then 20 of 100 ms", "share of ideal", _UNEVEN, Target(0.92), True),
    Row("booked", "200 items that need 1 to 8 of 16 CPUs", "share booked", _PACKING, Target(0.9), True),
    Row("longest-first", "400 items of known, uneven lengths on 16 workers", "best times", _PACKING, Target(1.03)),
    Row("short-maps", "1,000 maps of 32 items of 0.2 ms", "s", _SHORT_MAPS, Target(1, "pool")),
    Row("emcee", "emcee, 5 ms likelihood, 16 MB of globals", "s", _EMCEE, Target(1.15, "pool")),
    Row("global", "driver's peak memory, 150 calls with an 8 MB global", "MB", _GLOBAL, Target(100)),
    Row("journal", "map of 100,000 trivial items with `journal=`", "plain maps", _STORED, Target(15)),
    Row("named", "the same with `name=`, in a named cluster", "plain maps", _STORED, Target(15)),
    Row("resume", "resuming a journal of 100,000 trivial items", "first runs", _STORED, Target(0.5)),
    Row("evidence", "map of 200 items of 10 ms with `journal=`", "plain maps", _STORED, Target(1.02)),
    Row("array", "echo of a 256 MiB array", "MB/s", _ARRAY, Target(2, "dask"), True, rival="ray"),
    Row("array-memory", "extra driver memory for that echo", "arrays", _ARRAY, Target(2.2)),
    Row(
        "commands",
        "5,000 trivial commands into files",
        "commands/s",
        _COMMANDS,
        Target(2, "hyperqueue"),
        True,
        "parallel",
    ),
    Row("file", "a 512 MiB file from the far end", "MB/s", _FILE, more_is_better=True),
    Row("spread-one", "`share` of 256 MiB to 1 host", "s", _SPREAD),
    Row("spread", "`share` of 256 MiB to 8 hosts", "s", _SPREAD),
    Row("spread-sent", "what the driver sends for that", "copies", _SPREAD),
    Row("kept", "through the driver, for a 256 MiB kept value", "MiB", _KEPT),
    Row("imports", "extra wait for a project of 100 modules, 50 ms away", "round trips", _IMPORTS),
    Row("script-2", "whole script, 2 workers", "s", Case("script"), Target(1, "loky")),
    Row("script-16", "whole script, 16 workers", "s", _SIXTEEN, Target(0.4, "loky")),
    Row("memory", "idle memory per worker", "MiB", _IDLE, Target(0.4, "dask")),
    Row("memory-all", "the same, with helper processes", "MiB", _IDLE),
    Row("idle-driver", "idle driver", "% of a core", _IDLE),
    Row("idle-worker", "idle worker", "% of a core", _IDLE),
    Row("slurm", "script start to 8 joined Slurm workers", "s", _SLURM, Target(0.25, "dask")),
    Row("slurm-result", "script start to their first result", "s", _SLURM),
]
