"""Where a runner's main thread is. The runner says so itself if it can get the GIL; if not, faulthandler dumps it."""

import os
import re
import threading
from collections.abc import Iterable

from workers import cpython

Frame = tuple[str, int, str]
"""One frame of a stack: its file, line and function."""

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_START_OF_A_CALL = os.path.join(_LIBRARY, "worker", "running.py")
_MOST_FRAMES = 100


def of_main_thread() -> list[Frame]:
    frame, frames = cpython.frame_of(threading.main_thread()), []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _of_the_call(frames)


def in_dump(dump: str) -> list[Frame]:
    """The call's frames in a dump. faulthandler lists the main thread last, and escapes all that is not ASCII."""
    found = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', dump.rpartition("most recent call first")[2], re.M)
    return _of_the_call((_unescaped(file), int(line), _unescaped(function)) for file, line, function in found)


def is_ours(file: str) -> bool:
    return file.startswith(_LIBRARY)


def _of_the_call(innermost_first: Iterable[Frame]) -> list[Frame]:
    """The call's own frames: without this library's, and those that started the runner."""
    frames = list(innermost_first)
    starts = [depth for depth, frame in enumerate(frames) if frame[0] == _START_OF_A_CALL]
    return [frame for frame in frames[: max(starts, default=None)] if not is_ours(frame[0])][:_MOST_FRAMES]


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", "replace")
