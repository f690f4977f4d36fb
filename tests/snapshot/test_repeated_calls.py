"""A function or class is pickled and loaded once for many calls. No change on either side may go unseen for that."""

import pytest

from tests.support import run_script

SCRIPT = """
import dataclasses
import numpy
from workers import add_workers, pmap, remote_call_fetch

TABLE, LISTS, TAGS, ARRAY = {"a": 1, "b": [2]}, [[1, 2], [3]], {"x"}, numpy.arange(4)

class Base:
    shift = 0

@dataclasses.dataclass
class Config(Base):
    sizes: list[int]
    rate: float | None = 0.5

    @property
    def twice(self):
        return 2 * self.rate

    @staticmethod
    def unit(name="m", *, power=1):
        return name, power

def counter():
    count = 0
    def step(by=0):
        nonlocal count
        count += by
        return count
    return step

CONFIG, step = Config([1]), counter()

def look(edit=""):
    seen = TABLE, LISTS, TAGS, ARRAY, ARRAY.dtype, CONFIG, CONFIG.twice, CONFIG.shift, Config.unit(), step()
    text = repr((seen, getattr(look, "note", None), sorted(vars(CONFIG))))
    getattr(__import__("builtins"), "exec")(edit, getattr(look, "__globals__"))
    return text

EDITS = [
    "TABLE['a'] = 1.0", "TABLE['a'] = True", "TABLE['b'].append(3)", "TABLE['c'] = TABLE.pop('b')",
    "LISTS[1].insert(0, LISTS[0].pop())", "TAGS.clear()", "ARRAY[1] = 9", "ARRAY.resize((2, 2), refcheck=False)",
    "CONFIG.sizes[0] = 7", "CONFIG.rate = 0.25", "CONFIG.extra = 1", "Base.shift = 1", "Config.shift = 2",
    "Config.twice = property(lambda self: 0)", "Config.unit.__defaults__ = ('km',)", "step(4)", "look.note = 'n'",
    "Config.unit.__kwdefaults__['power'] = 2", "del Config.shift", "TABLE = {}",
]
add_workers(1)
for edit in EDITS:
    before = look()
    assert [remote_call_fetch(look, 2) for _ in range(6)] == [before] * 6
    if WHERE == "script":
        look(edit)
        assert look() != before, edit
    elif "shift" not in edit:  # an attribute that a call adds to a class stays, since the class does
        remote_call_fetch(look, 2, edit)
    assert remote_call_fetch(look, 2) == look() == pmap(look, [""])[0], edit
from workers.serialize import functions
print(functions.known(look) is not None)
"""


@pytest.mark.parametrize("where", ["script", "call"])
def test_each_kind_of_change(tmp_path, where):
    assert run_script(tmp_path, SCRIPT.replace("WHERE", repr(where))).stdout == "True\n"


CLASSES = """
import abc, dataclasses, enum, functools, typing
from workers import add_workers, pmap, remote_call_fetch, remote_keep
from workers.serialize import functions

RATES = {"a": 1}

class Unit(enum.Enum):
    M, KM = 1, 1000
    def scale(self): return self.value

class Shape(abc.ABC):
    sides = [3]

class Size(typing.NamedTuple):
    width: int = 1

@dataclasses.dataclass
class Plate(Shape):
    size: Size = Size()
    unit: Unit = Unit.M

    def look(self, edit=""):
        unit = self.unit.scale(), getattr(self.unit, "symbol", None), self.unit is Unit.M
        text = repr((self, self.sides, RATES, unit, isinstance(1, Shape), Size()))
        getattr(__import__("builtins"), "exec")(edit, getattr(type(self).look, "__globals__"))
        return text

def look(plate, edit=""):
    return plate.look(edit)

def answers():
    ways = [(look, Plate()), (Plate().look,), (functools.partial(look, Plate()),), (lambda f: f(Plate()), look)]
    return {*(remote_call_fetch(f, 2, *args) for f, *args in ways * 3), *pmap(look, [Plate(), Plate()])}

add_workers(1)
for edit in [
    "RATES['a'] = 2", "Shape.sides.append(4)", "Shape.sides = [5]", "Unit.scale = lambda self: -1",
    "Size.__new__.__defaults__ = (2,)", "Unit.M.symbol = 'm'", "Shape.register(int)",
]:
    before = look(Plate())
    if "symbol" not in edit and "register" not in edit:  # what a call adds to a class stays, since the class does
        remote_call_fetch(look, 2, Plate(), edit)
    assert answers() == {before}, edit
    look(Plate(), edit)
    assert answers() == {look(Plate())} != {before}, edit
assert remote_call_fetch(lambda plate: plate, 2, Plate()) == Plate()
print([functions.known(kind) is not None for kind in (Unit, Shape, Size, Plate)])

def make(): return [tally]
def count(handle): return handle.get()[0].append(1) or len(handle.get()[0])
tally = []
assert [remote_call_fetch(count, 2, one) for one in [remote_keep(make, 2) for _ in range(3)]] == [1, 1, 1]

class Unhashable(type):
    def __eq__(self, other): return self is other
class Unused(metaclass=Unhashable): pass
Shape.register(str)

class Palette:
    colours = []
    def has(self, given): return given is self.colours, given is RATES
Palette.FIRST = Palette()
for _ in range(3):
    for given in (Palette.colours, RATES, []):
        assert remote_call_fetch(lambda one, given: one.has(given), 2, Palette(), given) == Palette().has(given)
    assert remote_call_fetch(lambda one: one is one.FIRST, 2, Palette.FIRST)
"""


def test_each_kind_of_change_in_the_classes_of_arguments(tmp_path):
    assert run_script(tmp_path, CLASSES).stdout == "[True, True, True, True]\n"


LARGE = """
from workers import add_workers, pmap, remote_call_fetch
from workers.serialize import functions

TABLE = {f"key {n}": [n, (n, [0])] for n in range(20_000)}

def look(edit=""):
    seen = len(TABLE), next(iter(TABLE)), repr((TABLE["key 1"], TABLE["key 2"]))
    getattr(__import__("builtins"), "exec")(edit, getattr(look, "__globals__"))
    return seen

add_workers(1)
for edit in [
    "TABLE['key 1'][0] = 1.0", "TABLE['key 1'][1][1].append(5)", "TABLE['key 2'].insert(0, TABLE['key 1'].pop())",
    "TABLE['key 0'] = TABLE.pop('key 0')", "TABLE['new'] = TABLE.pop('key 19999'); TABLE['more'] = 1",
]:
    before = look()
    assert [remote_call_fetch(look, 2) for _ in range(3)] + pmap(look, [""]) == [before] * 4
    remote_call_fetch(look, 2, edit), pmap(look, [edit])
    assert remote_call_fetch(look, 2) == before == pmap(look, [""])[0], edit
    look(edit)
    assert remote_call_fetch(look, 2) == look() == pmap(look, [""])[0] != before, edit
print(functions.known(look) is not None)
"""


@pytest.mark.slow
def test_each_kind_of_change_in_a_large_table(tmp_path):
    assert run_script(tmp_path, LARGE).stdout == "True\n"


def test_a_list_inside_a_tuple_that_items_share_is_each_ones_own(cluster):
    def grow(item):
        item[0][0].append(1)
        return len(item[0][0])

    cluster.add_workers(1)
    shared = ([],)
    assert cluster.pmap(grow, [(shared, n) for n in range(4)], batch_size=4) == [1] * 4


def test_arrow_slices_travel_without_their_table(cluster):
    arrow = pytest.importorskip("pyarrow")
    numbers = arrow.array(range(100_000))
    table = arrow.table({"number": numbers, "text": numbers.cast(arrow.string())})
    slices = [table.slice(start, 10) for start in (0, 5000)]
    cluster.add_workers(1)
    returned = cluster.pmap(lambda part: (part, part.get_total_buffer_size()), slices)
    assert [part for part, _ in returned] == slices and all(size < 1000 for _, size in returned)
