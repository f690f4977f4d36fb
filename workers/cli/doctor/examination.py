"""The steps that ask a worker about its surroundings.

What runs there is either from the standard library or a nested function, which travels by value: the worker's machine
need not have this module.
"""

import contextlib
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

from workers import Cluster
from workers.cli.doctor.report import Failed, Report
from workers.protocol.requests import RouteOf

T = TypeVar("T")

_CALL_SECONDS = 60
_ROUND_TRIPS = 20
_MOST_LISTED = 8
_BROUGHT_ALONG = {"hpc-workers", "cloudpickle", "msgpack"}
_ROUTES = {
    "loopback": "loopback: the worker dialled {}",
    "forward": "forward, with TLS: the worker dialled the driver at {}",
    "reverse": "reverse, with TLS: the worker could not reach the driver, which dialled it at {}",
    "relay": "relay, with TLS: through the SSH login",
}


def examine(cluster: Cluster, worker: int, report: Report) -> None:
    def ask(step: str, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return cluster.remote_call(function, worker, *arguments).result(_CALL_SECONDS)
        except Exception as error:
            fix = "The worker joined, but cannot answer a call. Check its Python, and the job's memory and time."
            raise Failed(step, str(error) or f"no answer in {_CALL_SECONDS} s", fix) from None

    def machine() -> tuple[str, str, int | None]:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return platform.node(), platform.platform(terse=True), cpus

    def interpreter() -> tuple[str, str]:
        import sys

        return platform.python_version(), sys.executable

    def packages() -> dict[str, str]:
        from importlib.metadata import distributions

        found = [(package.metadata["Name"], package.version) for package in distributions()]
        return {name.lower().replace("_", "-"): version for name, version in reversed(found) if name}

    kind, address = cluster._driver.ask(RouteOf(worker))
    report.ok("network", _ROUTES[kind].format(address))
    report.ok("node", "{} ({}), {} CPUs usable".format(*ask("node", machine)))
    report.ok("python", "{} at {}".format(*ask("python", interpreter)))
    _compare_packages(packages(), ask("packages", packages), report)
    _check_folder(lambda path: ask("folder", os.path.exists, path), ask("folder", os.getcwd), report)
    seconds = []
    for _ in range(_ROUND_TRIPS):
        began = time.perf_counter()
        ask("round trip", int)
        seconds.append(time.perf_counter() - began)
    report.ok("round trip", f"{1000 * statistics.median(seconds):.2f} ms, the median of {_ROUND_TRIPS} calls")


def _compare_packages(here: dict[str, str], there: dict[str, str], report: Report) -> None:
    names = sorted(here.keys() - _BROUGHT_ALONG)
    different = [
        f"{name} {there[name]} (here {here[name]})" for name in names if there.get(name, here[name]) != here[name]
    ]
    missing = [f"{name} {here[name]}" for name in names if name not in there]
    lines = [
        f"{label}: {_few(found)}" for label, found in [("other version", different), ("missing", missing)] if found
    ]
    if lines:
        advice = "If your functions use any of these, install it there, choose another python, or pass packages='same'."
        report.note("packages", "\n".join([*lines, advice]))
    else:
        report.ok("packages", f"all {len(names)} of the driver's are there, in the same versions")


def _few(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + (f" and {len(items) - _MOST_LISTED} more" * (len(items) > _MOST_LISTED))


def _check_folder(worker_sees: Callable[[str], bool], its_folder: str, report: Report) -> None:
    """With a new file, since a folder of the same name may be another folder."""
    here = os.getcwd()
    works_in = "" if its_folder == here else f"; the worker works in {its_folder}"
    with contextlib.ExitStack() as stack:
        try:
            marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=here, prefix=".workers-doctor-"))
        except OSError as error:
            report.note("folder", f"cannot tell whether {here} is shared: {error.strerror}{works_in}")
            return
        if worker_sees(marker.name):
            report.ok("folder", f"{here} is shared{works_in}")
        else:
            advice = "Your code is sent to workers. For data files, use include or a shared folder."
            report.note("folder", f"{here} is not shared{works_in}\n{advice}")
