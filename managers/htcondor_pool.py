"""Whether any slot of an HTCondor pool could ever run a job. HTCondor itself lets such a job idle for ever.

Failing a job that might have run is worse than waiting, so only what does not change with a pool's load is judged.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from managers.batch import Scheduler
from managers.launch import Ending, State, Status

JOB_ATTRIBUTES = "JobUniverse,RequestCpus,RequestMemory,RequestGPUs,Requirements,WorkersWaitForSlots"
_OUTSIDE_THE_POOL = (7, 9, 12)
"""The scheduler, grid and local universes."""
_UNITS = ("CPUs", "MB of memory", "GPUs")
_REQUESTS = ("RequestCpus", "RequestMemory", "RequestGPUs")
# The totals, since Cpus and the like count only what is free.
_SIZES = ("TotalSlotCpus ?: Cpus ?: 0", "TotalSlotMemory ?: Memory ?: 0", "TotalSlotGPUs ?: TotalGPUs ?: 0")
_IS_GLIDE_IN = "GLIDEIN_Site =!= undefined || GLIDEIN_ToDie =!= undefined || IS_GLIDEIN =?= true"
_LASTING = re.compile(r"(?i)(TARGET\.)?(Arch|Microarch|OpSys\w*|Machine|Has\w+)|true|false|undefined|is|isnt")
_TOKEN = r'"(?:\\.|[^"\\])*"|[\w.]+|=[?!]=|&&|\|\||\s+|.'
_FIX = "Ask for what a slot has: see `condor_status`. To wait for new slots, add options='+WorkersWaitForSlots = true'."


@dataclass(frozen=True)
class Demand:
    sizes: tuple[int, ...]
    """In `_UNITS`. 0 for a request that is an expression."""
    conditions: tuple[str, ...]
    """Those of the job's requirements that are about a machine's lasting properties."""

    @classmethod
    def of(cls, job: Mapping[str, Any]) -> "Demand | None":
        """From `condor_q -json`. None for a job that is not to be judged."""
        if job.get("WorkersWaitForSlots") is True or job.get("JobUniverse") in _OUTSIDE_THE_POOL:
            return None
        sizes = tuple(size if isinstance(size := job.get(name), int) else 0 for name in _REQUESTS)
        expression = re.fullmatch(r"/Expr\((.*)\)/", str(job.get("Requirements")), re.DOTALL)
        clauses = _clauses(re.findall(_TOKEN, expression[1])) if expression else ()
        return cls(sizes, tuple(_for_a_slot(clause) for clause in clauses if _is_lasting(clause)))


def outlook(scheduler: Scheduler, demand: Demand) -> Status | None:
    """The status of an idle job that no slot fits. None if one does, or if the pool does not answer."""
    conditions = " && ".join(f"({condition})" for condition in demand.conditions) or "true"
    columns = [*(f"int({size})" for size in _SIZES), f"({conditions}) =?= true", _IS_GLIDE_IN]
    done = scheduler.run(["condor_status", "-constraint", "DynamicSlot =!= true", "-af", *columns], timeout=20)
    slots = re.findall(r"^(\d+) (\d+) (\d+) (true|false) (true|false) *$", done.stdout, re.MULTILINE)
    if done.code != 0 or len(slots) != len(done.stdout.strip().splitlines()):
        return None
    if not slots:
        return Status(State.QUEUED, "idle: the pool has no slots now")
    suitable = [tuple(map(int, slot[:3])) for slot in slots if slot[3] == "true"]
    if any(all(has >= asked for has, asked in zip(slot, demand.sizes, strict=True)) for slot in suitable):
        return None
    lack = _lack(demand.sizes, suitable) if suitable else f"no slot meets the requirements {conditions}"
    if any(slot[4] == "true" for slot in slots) or _flocks(scheduler):
        return Status(State.QUEUED, f"idle until other slots come: {lack}")
    return Status(State.QUEUED, lack, Ending.NEVER_STARTS, _FIX)


def _lack(asked: tuple[int, ...], slots: list[tuple[int, ...]]) -> str:
    most = [max(column) for column in zip(*slots, strict=True)]
    over = [index for index, size in enumerate(asked) if size > most[index]]
    shown = over or [index for index, size in enumerate(asked) if size]
    wanted, largest = (" and ".join(f"{sizes[index]} {_UNITS[index]}" for index in shown) for sizes in (asked, most))
    apart = "" if over else ", but not all in one"
    return f"you asked for {wanted}; the most that any suitable slot has is {largest}{apart}"


def _flocks(scheduler: Scheduler) -> bool:
    """Whether jobs may go on to other pools, whose slots are not listed here."""
    done = scheduler.run(["condor_config_val", "FLOCK_TO"], timeout=20)
    return bool(done.stdout.strip()) if done.code == 0 else "Not defined" not in done.stdout + done.stderr


def _clauses(tokens: list[str]) -> Iterator[list[str]]:
    """The parts of an expression that must all be true."""
    parts: list[list[str]] = [[]]
    depth, outside = 0, []
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if not depth and not token.isspace():
            outside.append(token)
        if not depth and token == "&&":
            parts.append([])
        else:
            parts[-1].append(token)
    if outside == [")"]:
        yield from _clauses(tokens[tokens.index("(") + 1 : len(tokens) - 1 - tokens[::-1].index(")")])
    elif "&&" in outside and "||" not in outside and "?" not in outside:
        for part in parts:
            yield from _clauses(part)
    else:
        yield tokens


def _is_lasting(clause: list[str]) -> bool:
    return all(_LASTING.fullmatch(token) for token in clause if re.match(r"[A-Za-z_]", token))


def _for_a_slot(clause: list[str]) -> str:
    return "".join(re.sub(r"(?i)^TARGET\.", "", token) for token in clause).strip()
