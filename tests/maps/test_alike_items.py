"""Items and results of one shape travel in columns. They must arrive as pickle would have brought them."""

import collections
import dataclasses
import pickle
import random

import numpy as np
import pytest

from tests.support import run_script
from workers.serialize.columns import in_columns

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    y: object


class Bare:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Doubling(Pair):
    def __new__(cls, left, right):
        return super().__new__(cls, [left, left], right)


class Forgetful(Bare):
    def __getstate__(self):
        return {"x": self.x}


class Shadowed:
    x = property(lambda self: 0)

    def __init__(self, x, y):
        vars(self).update(x=x, y=y)


class Slotted(Bare):
    __slots__ = ("y",)


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = np.zeros(2)
LEAVES = [
    *(int, float, str, np.float64, np.float32, np.uint8, np.bool_, np.complex64, np.longlong, np.str_),
    lambda n: np.timedelta64(n, "s"),
    lambda n: [n, None],
    lambda n: [[n]],
    lambda n: SHARED,
    lambda n: np.full(3, n),
    lambda n: np.array(n),
    lambda n: np.arange(8.0)[n % 2 :: 2],
    lambda n: np.full((2, 3), n, "f4"),
    lambda n: np.full((2, 3), n, order="F"),
    lambda n: np.full(3, n, ">i4"),
    lambda n: np.full(3, n, np.dtype("i8", metadata={"unit": "m"})),
    lambda n: read_only(np.full(3, n)),
    lambda n: np.ma.array([n, 1], mask=[0, 1]),
]
HOLDERS = [Pair, Point, Bare, Doubling, Forgetful, Shadowed, Slotted, lambda x, y: (x, y), lambda x, y: (x, x)]
HOLDERS += [lambda x, y: {"x": x, "y": y}, lambda x, y: {"y": x, "x": y}, lambda x, y: {1: x, 2: y}]


def maker(dice, depth):
    if not depth or dice.random() < 0.3:
        return dice.choice(LEAVES)
    holder, left, right = dice.choice(HOLDERS), maker(dice, depth - 1), maker(dice, depth - 1)
    return lambda n: holder(left(n), right(n))


def portrait(value, seen):
    """All that tells it from another, with which changeable objects are one."""
    if isinstance(value, np.generic | int | float | str | None):
        return type(value), repr(value)
    if isinstance(value, tuple):
        return type(value), [portrait(one, seen) for one in value]
    number = seen.setdefault(id(value), len(seen))
    if isinstance(value, np.ndarray):
        flags = value.flags.writeable, value.flags.c_contiguous, value.flags.f_contiguous
        return type(value), number, value.tolist(), value.dtype.str, value.dtype.metadata, flags
    if isinstance(value, list):
        return list, number, [portrait(one, seen) for one in value]
    members = value if isinstance(value, dict) else vars(value) | {"by name": getattr(value, "y", None)}
    return type(value), number, [(name, portrait(one, seen)) for name, one in members.items()]


def test_they_arrive_as_from_pickle():
    in_columns_too = 0
    for seed in range(1000):
        dice = random.Random(seed)
        values = list(map(maker(dice, 2), range(20)))
        if dice.random() < 0.3:
            values[dice.randrange(20)] = dice.choice([values[0], maker(dice, 2)(3)])
        in_columns_too += (packed := in_columns(values)) is not values
        ours, plain = (pickle.loads(pickle.dumps(one, 5)) for one in (packed, values))
        assert portrait(ours, {}) == portrait(plain, {}), seed
    assert in_columns_too > 80


def test_a_map_of_them(tmp_path):
    script = """
        import dataclasses, numpy as np
        from workers import add_workers, pmap

        class Flag:
            def __init__(self, name): self.name = name

        @dataclasses.dataclass
        class Sample:
            row: np.ndarray
            weight: np.float32

        def scaled(sample):
            sample.row *= 2
            return {"total": sample.row.sum(), "sample": sample}

        add_workers(1)
        table, FLAG = np.arange(600.0).reshape(200, 3), Flag("global")
        results = pmap(scaled, [Sample(row, np.float32(1)) for row in table], batch_size=100)
        assert [one["total"] for one in results] == list(2 * table.sum(axis=1)) and table.max() == 599
        assert {(type(one["sample"]), type(one["sample"].weight)) for one in results} == {(Sample, np.float32)}
        flags = [FLAG, *map(Flag, "abcdefghijklmnopqrstuvwxyz")]
        assert pmap(lambda flag: flag is FLAG, flags, batch_size=100) == [flag is FLAG for flag in flags]
        class Body:
            all = []
            def __init__(self, x): self.x = x; Body.all.append(self)
            def nearest(self): return min(abs(one.x - self.x) for one in Body.all if one is not self)
        assert pmap(lambda body: body.nearest(), list(map(Body, range(40))), batch_size=20) == [1] * 40
        mapped = np.memmap("table", "f8", "w+", shape=(40, 2))
        pmap(lambda row: row.fill(7) or 1, list(np.asarray(mapped)), batch_size=40)
        print(mapped.min())
    """
    assert run_script(tmp_path, script).stdout == "7.0\n"


@pytest.mark.parametrize("count", [3, 40])
def test_results_of_a_class_that_the_script_cannot_load_fail_and_do_not_run_again(tmp_path, count):
    script = f"""
        import sys, types
        from workers import add_workers, pmap

        def make(n):
            if "only_here" not in sys.modules:
                exec("class Odd: pass", vars(sys.modules.setdefault("only_here", types.ModuleType("only_here"))))
            print("ran")
            (odd := sys.modules["only_here"].Odd()).n = n
            return odd

        add_workers(1)
        results = pmap(make, range({count}), batch_size={count}, on_error=str)
        assert all("No module named 'only_here'" in text for text in results), results
    """
    assert run_script(tmp_path, script).stdout.count("ran") == count
