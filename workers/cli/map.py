"""Run COMMAND once for each value, as in: workers map 'gzip -k {}' ::: *.log

Several ::: give all their combinations. With none, the values are the rows of --csv, or the lines of standard input.
In COMMAND, {} or {0} is a value, {name} a column of the CSV file and {index} the item's number. Values stay text.

A value has .name, .stem, .suffix and .parent. There may be at most a million items, and blank lines are skipped. After
::: only the long options are options, so -n and -o go first. With --folder, an item finds there the files that its
values name by a relative path, and programs such as ./solver.

Output comes in the items' order. Failures are listed at the end, and the status is then 1. After Ctrl-C or a failure
it names a journal to resume from, even if you gave none.

The CSV file is UTF-8 with a header, separated by commas, semicolons, tabs or bars. A title, empty rows and spaces
around a value are skipped, and {wing_span} matches the column Wing Span. If a number has a comma, give --decimal.
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from typing import Any, BinaryIO

from managers import LocalManager
from workers.api.cluster import Cluster
from workers.cli import sheets, targets
from workers.errors import WorkersError
from workers.files.command import Command
from workers.files.fields import BUILT_IN, Field, FieldTemplate, Row, Word
from workers.files.file import File
from workers.files.folders import Folders
from workers.files.item_folders import OUTPUTS
from workers.maps.spec import check_files
from workers.observe.progress import progress_bar
from workers.observe.text import counted, printable
from workers.worker.batches import MapSpec

_SOURCE = ":::"
_MOST_ITEMS = 1_000_000
_FAILURES_NAMED = 10
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workers map [OPTIONS] COMMAND [::: VALUE ...]..."
    add = parser.add_argument
    add(
        "command",
        metavar="COMMAND",
        nargs="+",
        help="a line for the shell, in quotes; with no field, the values follow it",
    )
    add("--csv", metavar="FILE", help="take the items from this file's rows")
    add("--decimal", choices=[",", "."], metavar="MARK", help="the file's decimal mark; a comma is run as a point")
    add("--on", metavar="WHERE", default="local", help="a queue, a manager such as slurm, or an SSH host")
    add("-n", type=int, help="how many workers")
    targets.add_options(parser)
    add("--folder", metavar="TEMPLATE", help="run each item in an empty folder, and keep that here, as runs/{index}")
    add("--file", metavar="PATH", action="append", default=[], help="a file or folder that every item finds in its own")
    add("--journal", metavar="FOLDER", help="record the results, so that the same command runs only what is missing")
    add(
        "--stale",
        choices=["auto", "recompute", "raise", "keep"],
        default="auto",
        help="for results that are out of date",
    )
    add("--timeout", metavar="TIME", help="for each item, such as 90 or 5m")
    add("--retries", type=int, default=0, metavar="N", help="further attempts for an item that fails")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse the command line. After `:::` every word is a value, even with a dash, but for this verb's long options."""
    first = words.index(_SOURCE) if _SOURCE in words else len(words)
    options, sources, rest = words[:first], list[list[str]](), iter(words[first:])
    for word in rest:
        if word == _SOURCE:
            sources.append([])
        elif word.startswith("--") and word.partition("=")[0] in parser._option_string_actions.keys() - {"--help"}:
            options += [word, *itertools.islice(rest, "=" not in word)]
        else:
            sources[-1].append(word)
    for flag, value in (pair for source in sources for pair in itertools.pairwise(source)):
        if flag not in options and ((flag == "-n" and value.isdecimal()) or (flag == "-o" and "=" in value)):
            parser.error(f"`{flag} {value}` after ::: may be an option or two values. Give {flag} before the command.")
    arguments, unknown = parser.parse_known_intermixed_args(options, argparse.Namespace(verb="map", sources=sources))
    if unknown:
        parser.error(f"there is no option {unknown[0]}. If it is the program's, put the whole command in quotes.")
    if sources and arguments.csv:
        parser.error("give either ::: or --csv.")
    if arguments.n is not None and arguments.n < 1:
        parser.error("-n must be at least 1.")
    return arguments


def run(arguments: argparse.Namespace) -> int:
    line = arguments.command[0] if len(arguments.command) == 1 else arguments.command
    in_line = [field for text in arguments.command for field in FieldTemplate(text).fields]
    items = _items(arguments, in_line, FieldTemplate(arguments.folder or "").fields)
    if items and not in_line:
        fields = [f"{{{number}}}" for number in range(len(items[0]))]
        line = " ".join([line.rstrip(), *fields]) if isinstance(line, str) else [*line, *fields]
    command = Command(line, [*arguments.file, *(_own_programs(arguments.command) if arguments.folder else ())])
    command.undecodable = "surrogateescape"
    folders = None if arguments.folder is None else Folders(arguments.folder)
    for file in command.files:
        file.identity()
    check_files(MapSpec(command, False, None, None, True, folders), items, is_stored=arguments.journal is not None)
    if not items:
        raise ValueError("There are no values to run it on.")
    journal = arguments.journal or tempfile.mkdtemp(prefix="workers-map-")
    tally = _Tally(items)
    try:
        with contextlib.closing(_results(arguments, command, items, journal)) as results:
            tally.follow(results, folders)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        tally.tell_failures()
        if tally.done < len(items) and (tally.done or arguments.journal or (tally.has_begun and tally.is_cut_short)):
            how = "the same command" if arguments.journal else f"it again with --journal {shlex.quote(journal)}"
            print(f"{tally.done:,} of {counted(len(items), 'item')} done. To go on, run {how}", file=sys.stderr)
        elif not arguments.journal:
            shutil.rmtree(journal, ignore_errors=True)
    return int(bool(tally.failures))


def _items(arguments: argparse.Namespace, in_line: list[Field], in_folder: list[Field]) -> list[Row]:
    named = {field.name for field in (*in_line, *in_folder) if isinstance(field.name, str)}
    places: dict[str, int] = {}
    rows: Any
    if arguments.csv:
        columns, rows = sheets.read(arguments.csv, named.difference(BUILT_IN), arguments.decimal)
        places = {name: columns.index(plain) for name in sorted(named) if (plain := sheets.plain_name(name)) in columns}
    elif arguments.sources:
        if (count := math.prod(map(len, arguments.sources))) > _MOST_ITEMS:
            raise ValueError(f"These values give {count:,} items, and it takes at most {_MOST_ITEMS:,}.")
        rows = itertools.product(*arguments.sources)
    elif sys.stdin is None or sys.stdin.isatty():
        arguments.parser.error("give the values after :::, with --csv, or on standard input.")
    else:
        lines = (os.fsdecode(line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")) for line in sys.stdin.buffer)
        rows = zip(filter(str.strip, lines))
    if len(rows := list(itertools.islice(rows, _MOST_ITEMS + 1))) > _MOST_ITEMS:
        raise ValueError(f"It takes at most {_MOST_ITEMS:,} items.")
    words = {text: Word(text) for row in rows for text in row}
    for text, word in words.items() if arguments.folder else ():
        if _is_own_file(text):
            word.file = File(text)
    return [Row.of([words[text] for text in row], places) for row in rows]


def _is_own_file(text: str) -> bool:
    """Whether the text names a file under this folder, which an item that runs in an empty folder would miss."""
    is_inside = not os.path.isabs(text) and os.pardir not in re.split(r"[/\\]", text) and not text.startswith("~")
    return is_inside and os.path.normpath(text) not in OUTPUTS and os.path.isfile(text)


def _own_programs(command: Sequence[str]) -> list[str]:
    words = re.findall(r"(?<![^\s;&|(])[\w.+-]+/[\w./+-]+(?![^\s;&|)])", " ".join(command))
    return [word for word in words if _is_own_file(word) and os.access(word, os.X_OK)]


def _results(
    arguments: argparse.Namespace, command: Command, items: list[Row], journal: str
) -> Generator[Any, None, None]:
    """Yields None once the map has begun, and then in order each item's CompletedProcess, or its error."""
    manager = targets.manager_for(arguments.on, arguments.config, arguments.options, arguments.n)
    if type(manager) is LocalManager and arguments.n is None and len(items) < (os.cpu_count() or 1):
        manager = targets.manager_for(arguments.on, arguments.config, arguments.options, len(items))
    options = {name: getattr(arguments, name) for name in ("folder", "retries", "stale")}
    timeout = float(arguments.timeout) if re.fullmatch(r"\d*\.?\d+", arguments.timeout or "") else arguments.timeout
    with Cluster() as cluster:
        cluster.add_workers(manager, min_workers=1)
        results = cluster.pimap(
            command, items, journal=journal, timeout=timeout, on_error=lambda error: error, **options
        )
        with contextlib.closing(results):
            yield None
            yield from results


class _Tally:
    def __init__(self, items: list[Row]) -> None:
        self._items = items
        self.done, self.has_begun, self.is_cut_short = 0, False, True
        self.failures: dict[int, str] = {}

    def follow(self, results: Iterator[Any], folders: Folders | None) -> None:
        """Passes each item's output on."""
        next(results)
        self.has_begun = True
        with progress_bar(total=len(self._items), unit="item", leave=False, delay=1) as bar:
            for index, result in enumerate(results):  # counted first, as Ctrl-C may follow its output at once
                if isinstance(result, Exception):
                    self.failures[index] = _cause_of(result)
                    bar.set_postfix_str(f"{len(self.failures):,} failed", refresh=False)
                else:
                    self.done += 1
                folder = folders.name_of(index, self._items[index : index + 1]) if folders else None
                for number, stream in enumerate((sys.stdout, sys.stderr)):
                    text = getattr(result, ("stdout", "stderr")[number], None)
                    if text != "":
                        bar.clear()
                        _write(stream.buffer, text, folder and os.path.join(folder, OUTPUTS[number]))
                bar.update()
        self.is_cut_short = False

    def tell_failures(self) -> None:
        by_cause = collections.defaultdict(list)
        for index, cause in self.failures.items():
            by_cause[cause].append(index)
        lines = [f"{len(self.failures):,} of {counted(len(self._items), 'item')} failed."] * bool(by_cause)
        for cause, indices in list(by_cause.items())[:_FAILURES_NAMED]:
            lines.append(f"  {counted(len(indices), 'item')}: {cause}")
            lines += [
                f"    item {index}: {shlex.join(self._items[index])[:200]}" for index in indices[:_FAILURES_NAMED]
            ]
            lines += [f"    and {len(indices) - _FAILURES_NAMED:,} more"] * (len(indices) > _FAILURES_NAMED)
        lines += [f"  and {len(by_cause) - _FAILURES_NAMED:,} more causes"] * (len(by_cause) > _FAILURES_NAMED)
        for line in lines:
            print(printable(line), file=sys.stderr)


def _write(stream: BinaryIO, text: str | None, path: str | None) -> None:
    if path:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as file:
            shutil.copyfileobj(file, stream)
    elif text:
        stream.write(text.encode(errors="surrogateescape"))
    stream.flush()


def _cause_of(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        hint = " (not found; --file puts a file into each item's folder)" * (error.returncode == 127)
        return (
            f"exit status {error.returncode}{hint}" if error.returncode > 0 else f"ended by signal {-error.returncode}"
        )
    text = re.sub(r" on worker \d+", "", str(error).partition("\n")[0])
    return text if isinstance(error, WorkersError) else f"{type(error).__name__}: {text}"
