"""An argument that the function holds too is that very object, as in the script."""

import pytest

BODIES = """
import collections, dataclasses
import numpy as np

class Body:
    def __init__(self, x): self.x, self.trail = x, []
    def others(self): return sum(one != self for one in BODIES)

@dataclasses.dataclass(slots=True)
class Spring:
    ends: list

Point = collections.namedtuple("Point", "x")
BODIES = list(map(Body, range(20)))
SUN, MASSES = BODIES[0], {one: 2 for one in BODIES}
KINDS = {
    "dicts": [{"x": 0} for _ in range(20)], "tuples": [(x, 0) for x in range(20)],
    "points": list(map(Point, range(20))), "arrays": list(np.zeros((20, 2))),
}

def weight(body): return MASSES.get(body, 0)
def others(body, by=1): return by * sum(one != body for one in BODIES)
def mass(body): return MASSES.get(body, 0) + sum(one is SUN for one in BODIES) + (body is SUN)
def place(item): return [at for kind in KINDS.values() for at, one in enumerate(kind) if one is item]
def ends(spring): return sum(map(others, spring.ends))
def trails(): return [x for one in BODIES for x in one.trail]
def step(body):
    body.x += sum(one.x for one in BODIES if one is not body)
    body.trail.append(body.x)
    return body
"""
HOMES = {
    "script": f"{BODIES}\nlab = sys.modules['__main__']\n",
    "module": "import lab\nfrom lab import ends, mass, others, place, step, trails\n",
}
SAME = """
def same(f, *makers):
    got, wanted = run(f, *(make() for make in makers)), list(map(f, *(make() for make in makers)))
    assert got == wanted, (got, wanted)
"""


@pytest.fixture(params=HOMES)
def with_bodies(request):
    def run(scripts, source):
        scripts.write({"lab.py": BODIES})
        scripts.run_quietly(f"{HOMES[request.param]}{SAME}if True:{source}")

    return run


def test_in_a_map(both, with_bodies):
    source = """
    start()
    same(mass, lambda: lab.BODIES)
    same(lab.weight, lambda: lab.BODIES)
    same(place, lambda: [one for kind in lab.KINDS.values() for one in kind[:3]])
    same(ends, lambda: (lab.Spring([one, lab.SUN]) for one in lab.BODIES))
    assert fetch(others, lab.BODIES[3]) == 19
    """
    with_bodies(both, source)


@pytest.mark.slow
def test_from_any_iterable_and_through_any_interface(local, with_bodies):
    source = """
    import itertools
    start()
    bodies, each = lab.BODIES, [19] * 20
    same(others, lambda: bodies, lambda: range(20))
    same(lambda pair: [*map(others, pair)], lambda: itertools.combinations(bodies[:6], 2))
    same(lambda pair: others(pair[1]), lambda: enumerate(bodies))
    assert pmap(lambda body: body.others(), bodies) == pmap(lab.Body.others, bodies) == each
    assert list(pimap(others, iter(bodies))) == remote_map(others, bodies).result() == each
    assert list(Executor().map(others, bodies)) == pmap(others, bodies, journal="journal") == each
    assert remote_call(others, ANY, body=bodies[4], by=2).result() == 38
    assert remote_keep(others, 2, bodies[4]).get() == 19
    """
    with_bodies(local, source)


def test_what_an_item_does_to_its_own_reaches_no_other(local, with_bodies):
    source = """
    start()
    for size in (1, 7, 20):
        assert [(one.x, one.trail) for one in pmap(step, lab.BODIES, batch_size=size)] == [(190, [190])] * 20
    assert run(lambda _: trails(), range(4)) == [[]] * 4
    """
    with_bodies(local, source)


def test_changes_that_cannot_be_undone_in_place(local):
    local.run_quietly("""
        import collections
        import numpy as np
        class Cell:
            def __init__(self): self.field, self.counts, self.x = np.zeros(3), collections.Counter(), 0
        CELLS = [Cell(), Cell()]
        def changing(change):
            def run_it(cell): return sum(one is cell for one in CELLS) and (change(cell) or cell)
            return pmap(run_it, [CELLS[0]] * 3, batch_size=3)
        start(1)
        assert [one.field[0] for one in changing(lambda cell: cell.field.__iadd__(1) is None)] == [1] * 3
        assert [one.counts["a"] for one in changing(lambda cell: cell.counts.update("a"))] == [1] * 3
        assert [one() for one in changing(lambda cell: setattr(cell, "x", cell.x + 1) or (lambda: cell.x))] == [1] * 3
    """)


@pytest.mark.slow
def test_changes_while_a_map_is_under_way(local, with_bodies):
    source = """
    def look(body): return body.x, others(body)
    def moving(body):
        for x in (50, 60):
            body.x = x
            yield body
    start()
    later, job = pimap(look, lab.BODIES), remote_map(look, lab.BODIES)
    lab.BODIES[0].x = -5
    assert list(later) == job.result() == [(x, 19) for x in range(20)]
    assert [x for x, _ in pmap(look, moving(lab.BODIES[1]))] == [50, 60]
    """
    with_bodies(local, source)


@pytest.mark.slow
def test_an_item_that_holds_one_in_a_set_too_agrees_with_itself(local, with_bodies):
    source = """
    def among(body, group): return body in group, len(lab.BODIES)
    start()
    same(among, lambda: lab.BODIES[:4], lambda: [set(lab.BODIES[:2])] * 4)
    """
    with_bodies(local, source)


@pytest.mark.slow
def test_a_retry_and_a_nested_call_find_it_as_it_was(local, with_bodies):
    source = """
    def twice(body):
        body.trail.append(others(body))
        if not os.path.exists("tried"):
            raise ValueError(open("tried", "w").close())
        fetch(others, body)
        return body.trail, others(body)
    start(1)
    assert pmap(twice, [lab.BODIES[2]] * 3, retries=1) == [([19], 19)] * 3
    """
    with_bodies(local, source)


def test_a_class_that_lists_its_objects(local):
    local.run_quietly("""
        class Agent:
            all = []
            def __init__(self): self.all.append(self)
            def rank(self): return self.all.index(self)
        agents = [Agent() for _ in range(20)]
        start()
        assert pmap(Agent.rank, agents, batch_size=3) == [*range(20)] and fetch(Agent.rank, agents[7]) == 7
    """)


@pytest.mark.slow
def test_a_value_that_everywhere_has_set_stays_the_workers(local):
    local.write({"lab.py": "class Options: pass\nOPTIONS = Options()\nOPTIONS.level = 0\n"})
    local.run_quietly("""
        import lab
        start(1)
        everywhere(lambda: setattr(lab.OPTIONS, "level", 3))
        assert fetch(lambda given: (given.level, lab.OPTIONS.level), lab.OPTIONS) == (0, 3)
    """)


@pytest.mark.slow
def test_in_an_item_that_is_run_by_hand(local, with_bodies):
    source = """
    job, own = Registry("runs").map(LocalManager(1), others, lab.BODIES[:2]), lab.BODIES
    assert job.result() == [19, 19] and job.run_here(1) == 19 and lab.BODIES is own
    """
    with_bodies(local, source)


@pytest.mark.slow
@pytest.mark.parametrize("home", HOMES)
def test_in_a_named_map(desk, home):
    (desk.folder / "lab.py").write_text(BODIES)
    desk.work(f"import sys\n{HOMES[home]}assert pmap(others, lab.BODIES, name='others') == [19] * 20")
