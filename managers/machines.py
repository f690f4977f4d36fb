"""Machine specs and machine files, in Julia's notation: `[count*][user@]host[:port] [bind_address[:port]]`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from managers.base import PathLike, whole_number
from managers.remote.destination import Destination, is_ip_address
from managers.text import decode

Count = int | Literal["auto"]
Spec = str | tuple[str, Count]
Machines = dict[Destination, Count]

FILE_LIMIT = 1 << 20


def parse_specs(specs: str | Iterable[Spec] | Mapping[str, Count]) -> Machines:
    """The hosts in order of first mention; repeated ones add their counts. Raises TypeError or ValueError."""
    if isinstance(specs, str):
        specs = [specs]
    if not isinstance(specs, Iterable):
        raise TypeError(f"give a list of hosts, such as ['a', ('b', 4)], not {specs!r}. For a file, use from_file.")
    machines: Machines = {}
    for spec in specs.items() if isinstance(specs, Mapping) else specs:
        match spec:
            case str():
                _add(machines, spec, None)
            case [str(text), count] if count is not None:
                _add(machines, text, count)
            case _:
                raise TypeError(f"a machine is 'host' or ('host', count), not {spec!r}. Put such pairs in a list.")
    if not machines:
        raise ValueError("the list of hosts is empty")
    return machines


def read_machine_file(path: PathLike) -> Machines:
    """One spec a line; `#` starts a comment. Raises OSError or ValueError."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(FILE_LIMIT + 1)
    if len(data) > FILE_LIMIT:
        raise ValueError(f"{path} is not a machine file: it is larger than 1 MiB")
    machines: Machines = {}
    for number, line in enumerate(decode(data).splitlines(), 1):
        if spec := line.partition("#")[0].strip():
            try:
                _add(machines, spec, None)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not machines:
        raise ValueError(f"{path} names no host")
    return machines


def _add(machines: Machines, spec: str, given: object) -> None:
    prefix, star, rest = spec.rpartition("*")
    if star and given is not None:
        raise ValueError(f"{spec!r} is given a count twice")
    count = _count(spec, prefix if star else 1 if given is None else given)
    host, *more = rest.split() or [""]
    destination = Destination.parse(host)
    if len(more) > 1 or (more and not _is_bind_address(more[0])):
        raise ValueError(
            f"{spec!r}: only an IP address may follow the host. Name one host each, and write a count as 4*{host}"
        )
    earlier = machines.get(destination)
    if earlier is not None:
        if earlier == "auto" or count == "auto":
            raise ValueError(f"{destination} is listed twice, and 'auto' cannot be added to another count")
        count += earlier
    machines[destination] = count


def _count(spec: str, given: object) -> Count:
    if isinstance(given, str):
        word = given.strip().lower()
        if word == "auto":
            return "auto"
        if not re.fullmatch(r"[0-9]{1,9}", word):
            raise ValueError(f"{spec!r}: the count must be a whole number or 'auto', not {given!r}")
        given = int(word)
    return whole_number(f"the count of {spec!r}", given, least=1) or 1  # type: ignore[arg-type]


def _is_bind_address(text: str) -> bool:
    """Julia's workers listen there. Ours are reached through the login, so it is checked and then unused."""
    try:
        return is_ip_address(Destination.parse(text).host)
    except ValueError:
        return False
