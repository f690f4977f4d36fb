"""Machine specs and machine files: Julia's `[count*][user@]host[:port]`, Slurm's ranges and Open MPI's `slots=`."""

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
HOST_LIMIT = 100_000
_MOST_CPUS = 400
"""The largest number after a host in a file that is likelier to be MPICH's count than a port."""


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
    """Read a file with one spec on each line, where `#` starts a comment. Raises OSError or ValueError."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(FILE_LIMIT + 1)
    if len(data) > FILE_LIMIT:
        raise ValueError(f"{path} is not a machine file: it is larger than 1 MiB")
    machines: Machines = {}
    for number, line in enumerate(decode(data).splitlines(), 1):
        if spec := line.partition("#")[0].strip():
            try:
                _refuse_count_or_port(spec)
                _add(machines, spec, None)
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not machines:
        raise ValueError(f"{path} names no host")
    return machines


def _refuse_count_or_port(spec: str) -> None:
    found = re.fullmatch(r"([^*@:\s]+):([0-9]{1,3})", spec)
    if found and 0 < int(found[2]) <= _MOST_CPUS and int(found[2]) != 22:
        host, number = found.groups()
        raise ValueError(
            f"{spec!r} may mean {number} workers, as for MPICH, or SSH's port {number}."
            f" Write {number}*{host} for the first, or 1*{spec} for the second"
        )


def _add(machines: Machines, spec: str, given: object) -> None:
    prefix, star, rest = spec.rpartition("*")
    host, *words = rest.split() or [""]
    slots = [word[6:] for word in words if word.lower().startswith("slots=")]
    counts = [*[prefix] * bool(star), *slots, *[given] * (given is not None)]
    if len(counts) > 1:
        raise ValueError(f"{spec!r} is given a count twice")
    count = _count(spec, counts[0] if counts else 1)
    more = [word for word in words if not re.match(r"(max[-_])?slots=", word, re.IGNORECASE)]
    if len(more) > 1 or (more and not _is_bind_address(more[0])):
        raise ValueError(
            f"{spec!r}: only an IP address may follow the host. Name one host each, and write a count as 4*{host}"
        )
    for name in _expanded(host, HOST_LIMIT - len(machines)):
        _add_host(machines, Destination.parse(name), count)


def _expanded(host: str, room: int) -> list[str]:
    """The hosts in a range such as Slurm's `node[01-04,7]`. A bracketed IPv6 address has colons, and is left alone."""
    names = [""]
    for index, part in enumerate(re.split(r"\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\]", host)):
        endings = [] if index % 2 else [part]
        for first, last in re.findall(r"([0-9]+)-?([0-9]*)", part) if index % 2 else ():
            numbers = range(int(first), int(last or first) + 1)
            if not numbers:
                raise ValueError(f"{host!r}: the range {first}-{last} runs backwards")
            if len(names) * (len(endings) + numbers.stop - numbers.start) > room:
                raise ValueError(f"{host!r} makes more than {HOST_LIMIT:,} hosts")
            endings += [f"{number:0{len(first)}}" for number in numbers]
        names = [name + ending for name in names for ending in endings]
    return names


def _add_host(machines: Machines, destination: Destination, count: Count) -> None:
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
    """Whether this is an IP address, on which Julia's workers would listen.

    Ours are reached through the login, so it is checked and then unused.
    """
    try:
        return is_ip_address(Destination.parse(text).host)
    except ValueError:
        return False
