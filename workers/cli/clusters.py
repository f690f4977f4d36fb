"""List your named clusters: those that run, and those that have ended and still hold results."""

import argparse
import contextlib
import json
import sys
from typing import Any

from workers import cluster_folder
from workers.cli import reaching
from workers.cli.output import print_table

_JSON_VERSION = 1
_COLUMNS = ("name", "state", "host", "pid", "version", "clients", "workers", "coming", "maps")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    reaching.add_site_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(reaching.open_site(arguments)) as site:
        claims = site.call("listing")
    clusters = [_record(claim) for claim in claims if "error" not in claim]
    problems = [claim["error"] for claim in claims if "error" in claim]
    if arguments.json:
        print(json.dumps({"version": _JSON_VERSION, "clusters": clusters, "problems": problems}, indent=2))
    elif clusters:
        print_table([name.upper() for name in _COLUMNS], list(map(_row, clusters)))
    elif not problems:
        print(f"You have no named clusters{site.place or ' here. For those on another machine, add --via HOST'}.")
    for problem in problems:
        print(f"workers clusters: {problem}", file=sys.stderr)
    return int(bool(problems))


def _record(claim: dict[str, Any]) -> dict[str, Any]:
    state = claim.get("state", cluster_folder.ENDED)
    live = claim if claim["is_alive"] else {}
    return {
        "name": claim["name"],
        "state": state if live or state == cluster_folder.ENDED else "dead",
        "host": claim.get("host"),
        "pid": live.get("pid"),
        "version": "{} (Python {})".format(*claim["versions"]) if "versions" in claim else None,
        **{count: live.get(count) for count in ("clients", "workers", "coming")},
        "maps": [dict(zip(("name", "done", "total", "failed"), one, strict=False)) for one in claim.get("maps", ())],
        "folder": claim["folder"],
    }


def _map(one: dict[str, Any]) -> str:
    if one["total"] < 0:
        return f"{one['name']} waiting"
    return "{name} {done}/{total}".format(**one) + (f" ({one['failed']} failed)" if one.get("failed") else "")


def _row(record: dict[str, Any]) -> list[str]:
    shown = record | {"maps": ", ".join(map(_map, record["maps"]))}
    return ["" if shown[column] is None else str(shown[column]) for column in _COLUMNS]
