"""What later versions of Python do differently. Scripts behave on workers as they do by themselves."""

import sys
import textwrap

import pytest

from tests.support import run_script

lazy = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
CALLERS = {
    "worker": "add_workers(1)\ndef there(f, *args): return remote_call_fetch(f, 2, *args)\n",
    "job": "def there(f, *args): return Registry('jobs').submit(LocalManager(1), f, *args).result(60)\n",
}


@pytest.fixture(params=CALLERS)
def run(request, tmp_path, monkeypatch):
    """In the script, `there` runs a function in another process."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    prelude = "from managers import LocalManager\nfrom workers import *\n" + CALLERS[request.param]
    return lambda source: run_script(tmp_path, prelude + textwrap.dedent(source))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ever forked by default")
def test_a_process_pool_in_a_call_does_not_run_the_script_again(run, tmp_path):
    run("""
        import concurrent.futures, multiprocessing
        print("top level", file=open("ran", "a"), flush=True)

        def negate(x): return -x

        def work():
            with concurrent.futures.ProcessPoolExecutor(1) as executor, multiprocessing.Pool(1) as pool:
                return executor.submit(negate, 1).result(), pool.map(negate, [2])

        assert there(lambda: multiprocessing.get_start_method(allow_none=True)) is None  # so a call may still choose
        assert there(work) == (-1, [-2])
    """)
    assert (tmp_path / "ran").read_text() == "top level\n"


def test_classes_keep_their_annotations(run):
    run("""
        import dataclasses, typing

        class Plain:
            x: int
        class Child(Plain): pass
        class Row(typing.TypedDict):
            plain: Plain
            note: typing.NotRequired[str]
        class Pair(typing.NamedTuple):
            left: list[Plain]
        @dataclasses.dataclass(slots=True)
        class Point:
            x: float = 0

        def hints(kinds): return [(typing.get_type_hints(kind), kind.__annotations__) for kind in kinds]
        kinds = [Plain, Child, Row, Pair, Point]
        assert there(hints, kinds) == hints(kinds)
    """)


@lazy
def test_annotations_may_name_what_is_defined_later_or_never(run):
    run("""
        import annotationlib, dataclasses, functools, inspect, typing
        if typing.TYPE_CHECKING:
            from decimal import Decimal
        unrelated = open("unrelated", "w")

        @dataclasses.dataclass
        class Node:
            next: Node | None = None
            price: list[Decimal] = ()
            def cost(self, rate: Decimal) -> Decimal: return rate

        @dataclasses.dataclass
        class Tree:
            parent: Tree | None = None

        @functools.singledispatch
        def double(x: Decimal, *, times: int = 2) -> typing.nonsense: return times * x

        def local():
            class Inner(typing.NamedTuple):
                other: Missing
            return Inner(1)

        def look(node, inner):
            texts = annotationlib.get_annotations(type(node), format=annotationlib.Format.STRING)
            return node.next, node.cost(3), double(2), inner.other, list(texts), typing.get_type_hints(Tree)

        assert there(look, Node(Node()), local()) == (Node(), 3, 4, 1, ["next", "price"], {"parent": Tree | None})
        from decimal import Decimal
        assert Node.cost.__annotations__["rate"] is Decimal
    """)


@lazy
def test_a_journal_stores_such_classes(tmp_path):
    script = """
        import dataclasses
        from workers import *

        @dataclasses.dataclass
        class Node:
            next: Node | None = None

        def grow(node: Unknown):
            print("ran")
            return Node(node)

        assert pmap(grow, [Node()], journal="journal") == [Node(Node())]
    """
    assert [run_script(tmp_path, script).stdout for _ in range(2)] == ["ran\n", ""]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement came with Python 3.12")
def test_type_aliases_of_the_script_travel(run):
    run("""
        type Json = int | list[Json]
        type Pair[T] = tuple[T, T]

        class Box[T]:
            content: Pair[int]
            label: T

        def describe(value: Json, box: Box[int]): return str(Json.__value__), str(type(box).__annotations__["content"])
        assert there(describe, 1, Box()) == describe(1, Box())
    """)


@pytest.mark.slow
def test_stored_work_is_recognised_after_its_classes_have_moved_down_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path.parent / "cache"))
    script = """
        from managers import LocalManager
        from workers import *

        class Model:
            rate: float = 2

        def predict(x): return Model.rate * x

        assert pmap(predict, [1], journal="journal") == [2]
        assert Registry("jobs").submit(LocalManager(1), predict, 1, name="once").result(60) == 2
    """
    run_script(tmp_path, script)
    assert "Model" not in run_script(tmp_path, "\n\n" + script).stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="these came with Python 3.15")
def test_lazy_imports_and_sentinels_of_the_script_travel(run, tmp_path):
    (tmp_path / "lab.py").write_text(
        "lazy import decimal\nNONE = sentinel('NONE')\ndef one(): return decimal.Decimal(1)"
    )
    run("""
        lazy import json
        lazy import absent
        lazy from fractions import Fraction
        import lab
        MISSING = sentinel("MISSING")

        def use(given, default=MISSING):
            return json.dumps(1), Fraction(1, 2), lab.one(), given is default or absent.x, MISSING, lab.NONE

        answers = [there(use, MISSING) for _ in range(2)]
        assert answers == [use(MISSING)] * 2 == [there(use, MISSING)] * 2
    """)
