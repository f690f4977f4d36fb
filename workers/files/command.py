"""Command: a program as the function of a call or a map."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from workers.evidence.catalogue import FactKind
from workers.files import fields, trees
from workers.files.fields import Field, FieldTemplate, Values
from workers.files.file import File, as_in_the_script, given_path
from workers.files.item_folders import OUTPUTS, own_scratch
from workers.serialize.travelling import Travels
from workers.worker import file_reads, scratch
from workers.worker.running import current_call
from workers.worker.system import family

_PLAIN_LINE = re.compile(r"\s*[\w@%+:,./-]+(?: [\w@%+=:,./ -]*)?", re.ASCII)
_PLAIN_VALUE = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_HIDES_CONTEXT = re.compile(r"""['"`\\#$]|<<""")
_MOST_COPIED = 1 << 20
_LINES_SHOWN, _BYTES_SHOWN = 20, 4000
_MOST_RETURNED = 1 << 20
"""The most bytes that are returned of an output that is in the item's folder too."""


class CommandFailed(subprocess.CalledProcessError):
    """The error of a program that failed. Its text has the end of the output."""

    def __str__(self) -> str:
        ends = [(name, _last_lines(text)) for name, text in (("output", self.output), ("error output", self.stderr))]
        return "\n".join([super().__str__(), *(f"The end of its {name}:\n{end}" for name, end in ends if end)])


class Command:
    """A program to call like a function. It returns a `subprocess.CompletedProcess` whose output is text.

    Args:
        line: a line for the shell, or a list of words. `{}` and `{0}` stand for the call's arguments, and `{name}` for
            a field of a dict, dataclass or named tuple among them, or for `index`, `cpus` or `ranks`. A value is always
            one word of text, and a list gives several. Write `{{name}}` for the braces themselves.
        files: what the program finds in its working folder, under the same relative path, or else by its last part.

    Raises:
        subprocess.CalledProcessError: from a call, if the program fails.
        ValueError: the line is empty, or from a call, a field has no value.
        FileNotFoundError: from a call or a map, if one of `files` is missing.
    """

    __module__ = "workers"
    takes_a_folder = True
    undecodable = "replace"
    """What becomes of output that is no UTF-8."""

    def __init__(
        self, line: str | Sequence[str | os.PathLike[str] | int | float], files: Iterable[str | os.PathLike[str]] = ()
    ) -> None:
        if isinstance(line, str):
            self.line: str | tuple[Any, ...] = line.replace("\r\n", "\n")
        elif isinstance(line, Sequence) and all(isinstance(word, str | os.PathLike | int | float) for word in line):
            self.line = tuple(word if isinstance(word, str | os.PathLike) else str(word) for word in line)
        else:
            raise TypeError(f"Command takes a line for the shell or a list of words, not {line!r}")
        words = self.line.split() if isinstance(self.line, str) else list(map(str, self.line))
        if not words or any("\0" in word for word in words):
            raise ValueError("The command is empty, or holds a NUL character.")
        self.files = tuple(dict.fromkeys(map(File, [files] if isinstance(files, str | os.PathLike) else files)))
        if len(places := set(map(_place_of, self.files))) < len(self.files) or not places.isdisjoint(OUTPUTS):
            raise ValueError(
                f"Two of files={list(map(given_path, self.files))} would have one name, or that of an output."
            )
        # Anyone can see a name, and a line may begin with `TOKEN=value`.
        self.__qualname__ = os.path.basename(next((word for word in words if "=" not in word), "command"))

    def __repr__(self) -> str:
        files = f", files={list(map(given_path, self.files))}" * bool(self.files)
        return f"Command({self.line if isinstance(self.line, str) else list(self.line)!r}{files})"

    def __call__(self, *args: Any, **named: Any) -> "subprocess.CompletedProcess[str]":
        call = current_call()
        folder, _, is_mapped = (call and call.item_folder) or (None, "", False)
        line, words = _parsed(self.line).filled(values := Values(args, named, _built_in))
        _note_programs(_parsed(self.line).literal_words)
        with contextlib.ExitStack() as resources:
            with file_reads.unnoticed():
                if is_mapped:
                    outputs = [resources.enter_context(open(f"{folder}/{name}", "a+b", 0)) for name in OUTPUTS]
                else:
                    outputs = [resources.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in OUTPUTS]
                place = resources.enter_context(
                    _with_files([*self.files, *values.files], folder if is_mapped or not folder else os.getcwd())
                )
            code = _run(line, words, place, outputs)
            texts = [_text_in(file, self.undecodable, is_kept=is_mapped, has_failed=code != 0) for file in outputs]
        if code == 0:
            return subprocess.CompletedProcess(line, 0, *texts)
        error = CommandFailed(code, line, *texts)
        if code == 127 and is_mapped:
            error.add_note(
                "It ran in an empty folder. A program of your own gets there with Command(..., files=[...])."
            )
        raise error

    def check(self, args: Sequence[Any], named: Mapping[str, Any]) -> None:
        """Raises ValueError if these arguments do not fill the line."""
        with as_in_the_script():
            _parsed(self.line).filled(Values(args, named, lambda name: 0))

    @property
    def uses_its_position(self) -> bool:
        return "index" in _parsed(self.line).names


class _Line:
    def __init__(self, line: str | tuple[Any, ...]) -> None:
        self._whole = FieldTemplate(line) if isinstance(line, str) else None
        bare = self._whole.filled(lambda field: "_") if self._whole else ""
        is_plain = bool(_PLAIN_LINE.fullmatch(bare))
        self._may_quote_in_place = not _HIDES_CONTEXT.search(bare)
        self._words: list[FieldTemplate | os.PathLike[str]] = []
        """The line's words. Empty if only a shell can run it."""
        number = 0
        given = line if not isinstance(line, str) else _split(line) if is_plain or sys.platform == "win32" else ()
        for word in given:
            self._words.append(template := FieldTemplate(word, number) if isinstance(word, str) else word)
            number = getattr(template, "next_number", number)
        templates = [self._whole] if self._whole else [one for one in self._words if isinstance(one, FieldTemplate)]
        self.names = {field.name for one in templates for field in one.fields}
        self.literal_words = [
            word
            for one in templates
            for word in re.findall(r"[\w./+\0-]+", one.filled(lambda field: "\0"))
            if "\0" not in word
        ]

    def filled(self, values: Values) -> tuple[Any, list[str]]:
        """What to show and to give a shell, and the words if none is needed."""
        words = [text for word in self._words for text in _filled_word(word, values)]
        if self._whole is None or sys.platform == "win32":
            return words, words
        if words:
            return shlex.join(words), words
        if self._may_quote_in_place:
            return self._whole.filled(lambda field: " ".join(map(shlex.quote, _texts(field, values)))), words
        return _with_variables(self._whole, values), words


def _split(line: str) -> list[str]:
    return [word.strip('"') for word in shlex.split(line, posix=False)]


def _parsed(line: str | tuple[Any, ...]) -> _Line:
    """The parsed line, cached unless it holds a File. Equal Files may be of other versions."""
    return _Line(line) if not isinstance(line, str) and any(isinstance(word, Travels) for word in line) else _kept(line)


_kept = functools.lru_cache(256)(_Line)


def _texts(field: Field, values: Values) -> list[str]:
    value = values.of(field)
    return [fields.text_of(one, field) for one in (value if isinstance(value, list | tuple) else [value])]


def _filled_word(word: FieldTemplate | os.PathLike[str], values: Values) -> list[str]:
    if not isinstance(word, FieldTemplate):
        return [os.fspath(word)]
    if not word.fields:
        return word.pieces  # type: ignore[return-value]
    words = [""]
    for piece in word.pieces:
        first, *others = [piece] if isinstance(piece, str) else _texts(piece, values) or [""]
        words[-1:] = [words[-1] + first, *others]
    is_no_word = word.pieces[::2] == ["", ""] and not _texts(word.fields[0], values)
    return [] if is_no_word else words


def _with_variables(template: FieldTemplate, values: Values) -> str:
    """The filled line, with unsafe values as shell variables. A shell never runs one, even if this misreads quotes."""
    line, assigned, quotes = "", list[str](), [""]
    for piece in template.pieces:
        if isinstance(piece, str):
            line += piece
            _follow_quotes(piece, quotes)
            continue
        for number, text in enumerate(_texts(piece, values)):
            if not _PLAIN_VALUE.fullmatch(text):
                assigned.append(f"value_{len(assigned)}={shlex.quote(text)}; ")
                variable = f"${{value_{len(assigned) - 1}}}"
                text = {"": f'"{variable}"', '"': variable, "'": f"'\"{variable}\"'"}[quotes[-1]]
            line += " " * bool(number) + text
    return "".join(assigned) + line


def _follow_quotes(text: str, quotes: list[str]) -> None:
    """Update `quotes` after this text. It has the open quote, or an empty text, for the line and each `$(` in it."""
    for mark in re.findall(r"""\\[^']|\$\(|['")]""", text):
        if mark in "'\"" and quotes[-1] in ("", mark):
            quotes[-1] = mark * (not quotes[-1])
        elif mark == "$(" and quotes[-1] != "'":
            quotes.append("")
        elif mark == ")" and not quotes[-1] and len(quotes) > 1:
            quotes.pop()


def _built_in(name: str) -> int:
    call = current_call()
    if name == "index":
        return 0 if call is None else call.index
    if name == "ranks":
        return 1 if call is None else call.granted[1]
    return (call and call.cpus) or os.cpu_count() or 1


def _note_programs(words: Sequence[str]) -> None:
    """Note the programs that these words name, for a stored map.

    Other files of the system are not watched, but a solver may well be installed among them.
    """
    for word in words if file_reads.is_in_item else ():
        if "/" not in word and (program := _which(word, os.environ.get("PATH"))):
            file_reads.note_of_item(FactKind.NAMED, program)
        elif os.path.isabs(word) and not word.startswith(("/dev/", "/proc/", "/sys/")) and os.access(word, os.X_OK):
            file_reads.note_of_item(FactKind.NAMED, word)


def _which(word: str, path: str | None) -> str | None:
    call = current_call()
    assert call is not None
    if (word, path) not in call.input_paths:
        call.input_paths[word, path] = shutil.which(word, path=path) or ""
    return call.input_paths[word, path] or None


def _place_of(file: File) -> str:
    given = given_path(file)
    return file.name if os.path.isabs(given) or given.split(os.sep)[0] in (os.curdir, os.pardir) else given


@contextlib.contextmanager
def _with_files(files: Sequence[File], folder: str | None) -> Iterator[str | None]:
    """Gives the folder to run in. The files are put there, and go again unless the program has changed them."""
    sources = {_place_of(file): os.path.abspath(file) for file in files}
    for source in sources.values():
        os.stat(source)
    if not files or (
        folder is None and all(os.path.realpath(place) == os.path.realpath(path) for place, path in sources.items())
    ):
        yield folder
        return
    home = folder or tempfile.mkdtemp(dir=own_scratch())
    made: list[tuple[str, object]] = []
    try:
        for place, source in sources.items():
            _put(source, home, place, made)
        for name in set(os.listdir()).difference(os.listdir(home)) if folder is None else ():
            with contextlib.suppress(OSError):  # it sees the working folder too
                os.symlink(os.path.abspath(name), link := os.path.join(home, name))
                made.append((link, _mark_of(link)))
        yield home
    finally:
        with file_reads.unnoticed():
            for path, mark in reversed(made):
                with contextlib.suppress(OSError):  # the program has put something of its own there
                    if mark is None:
                        os.rmdir(path)
                    elif _mark_of(path) == mark:
                        os.unlink(path)
            if folder is None:
                _move_all(home, os.curdir)


def _move_all(folder: str, target: str) -> None:
    for path, status in list(trees.walk(folder)):
        if stat.S_ISDIR(status.st_mode):
            os.makedirs(trees.joined(target, path), exist_ok=True)
        else:
            shutil.move(trees.joined(folder, path), trees.joined(target, path))
    scratch.remove(folder)


def _mark_of(path: str) -> object:
    return (status := os.lstat(path)).st_ino, status.st_size, status.st_mtime_ns


def _put(source: str, home: str, place: str, made: list[tuple[str, object]]) -> None:
    """Put an input into the working folder.

    A program or a large file is a link. Folders are real ones, so that what is written into them is an output.
    """
    steps = place.split(os.sep)
    for path in [os.path.join(home, *steps[:count]) for count in range(1, len(steps))]:
        if not os.path.lexists(path):
            os.mkdir(path)
            made.append((path, None))
    for inner, status in trees.walk(source):
        if os.path.lexists(path := trees.joined(os.path.join(home, place), inner)):
            continue
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(path)
        elif sys.platform != "win32" and (status.st_size > _MOST_COPIED or status.st_mode & stat.S_IXUSR):
            os.symlink(trees.joined(source, inner), path)
        else:
            shutil.copy(trees.joined(source, inner), path)
            os.utime(path, (status.st_atime, status.st_mtime - 3))  # so that a write in the same tick shows
        made.append((path, None if stat.S_ISDIR(status.st_mode) else _mark_of(path)))


def _run(line: Any, words: list[str], folder: str | None, outputs: Sequence[IO[bytes]]) -> int:
    start = functools.partial(subprocess.Popen, cwd=folder, stdin=_nothing(), stdout=outputs[0], stderr=outputs[1])
    process = None
    try:
        process = start(words) if words else None
    except OSError as error:  # the shell may know it, and otherwise says what is wrong
        if not isinstance(line, str):
            outputs[1].write(f"{words[0]}: {error.strerror}\n".encode(errors="backslashreplace"))
            return 127 if isinstance(error, FileNotFoundError) else 126
    process = process or start([shell(), "-c", line])
    try:
        return process.wait()
    except BaseException:
        if sys.platform != "win32":
            family.kill_descendants(process.pid, since=0)
        process.kill()
        process.wait()
        raise


@functools.cache
def _nothing() -> int:
    return os.open(os.devnull, os.O_RDONLY)


@functools.cache
def shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def _text_in(file: IO[bytes], undecodable: str, *, is_kept: bool, has_failed: bool) -> str | None:
    size = file.seek(0, os.SEEK_END)
    if size > _MOST_RETURNED and is_kept and not has_failed:
        return None
    file.seek(max(size - _MOST_RETURNED, 0) if has_failed else 0)
    return file.read().decode(errors=undecodable) if size else ""


def _last_lines(text: str | None) -> str:
    return "\n".join(f"  {line}" for line in (text or "")[-_BYTES_SHOWN:].splitlines()[-_LINES_SHOWN:])
