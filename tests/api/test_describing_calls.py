"""A call as short text."""

import collections
import dataclasses
from pathlib import PurePosixPath

import numpy as np
import pytest

from workers.observe.text import describe_call


@dataclasses.dataclass
class Settings:
    rate: float
    data: object = None


class Broken:
    def __repr__(self):
        raise RuntimeError


class Loud:
    def __repr__(self):
        return "two\nlines \x1b[31m"


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ([], ""),
        (["data/s07.csv", 0.5, None], "'data/s07.csv', 0.5, None"),
        ([PurePosixPath("a/b"), range(9)], "PurePosixPath('a/b'), range(0, 9)"),
        ([{"b": 1, "a": (2,)}, {3}, set()], "{'b': 1, 'a': (2,)}, {3}, set()"),
        ([Settings(0.1, [0] * 99)], "Settings(rate=0.1, data=[0, 0, 0, 0, 0, 0, ...])"),
        ([np.zeros((9, 2)), collections.deque("ab")], "<ndarray of shape (9, 2)>, <deque of 2>"),
        ([Broken(), 1 << 99_999], "<Broken>, <int of 100000 bits>"),
        ([Loud()], "two lines \\x1b[31m"),
    ],
)
def test_arguments_read_as_in_a_script(args, text):
    assert describe_call("f", args) == f"f({text})"


def test_it_is_short_and_looks_at_little():
    seen = []

    class Counted:
        def __repr__(self):
            seen.append(self)
            return "x" * 9999

    many, loop = [Counted() for _ in range(10_000)], []
    loop.append(loop)
    for args in (
        [many],
        [set(many)],
        [dict.fromkeys(many)],
        [Settings(0, many)],
        many,
        ["x" * 10**6, bytes(10**6), loop],
    ):
        assert len(describe_call("f" * 999, args)) <= 200
    assert len(seen) < 200
