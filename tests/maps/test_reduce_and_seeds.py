import operator
import random

import numpy as np
import pytest

from tests.api.support import die
from workers import WorkersError, add_workers, item_seed, my_id, pimap, pmap, preduce, remote_call_fetch


def draw(_):
    return random.random(), np.random.random(), item_seed()


def fails_once(folder, failure):
    def item(index):
        value = draw(index)
        if index % 7 == 3 and not (folder / str(index)).exists():
            (folder / str(index)).touch()
            failure()
        return value

    return item


def test_preduce_keeps_the_order_whatever_the_batches(cluster):
    for workers in (0, 2):
        if workers:
            add_workers(workers)
        for batch_size in ("auto", 1, 7, 1000):
            for items in (range(1), range(-5, 3), range(300)):
                assert preduce(str, operator.add, iter(items), batch_size=batch_size) == "".join(map(str, items))
        assert preduce(operator.mul, operator.add, [1, 2, 3], [4, 5, 6]) == 32


def test_preduce_reduces_on_the_workers_first(pair):
    reducers = preduce(lambda _: [], lambda a, b: [*a, *b, my_id()], range(100), batch_size=25)
    assert len(reducers) == 99
    assert reducers.count(1) < 50


def test_preduce_counts_each_item_once_through_retries(pair, tmp_path):
    item = fails_once(tmp_path, lambda: 1 / 0)
    total = preduce(lambda i: item(i) and [i], operator.add, range(40), retries=1, batch_size=5, seed=0)
    assert total == list(range(40))


def test_preduce_raises_what_goes_wrong(pair):
    with pytest.raises(ValueError, match="at least one"):
        preduce(abs, operator.add, [])
    with pytest.raises(TypeError, match="no reducer"):
        preduce(abs, range(3))
    with pytest.raises(ZeroDivisionError):
        preduce(lambda x: 1 / x, operator.add, range(-9, 9))
    with pytest.raises(ZeroDivisionError):
        preduce(abs, operator.truediv, range(-9, 9), batch_size=18)


@pytest.mark.slow
def test_seeded_results_depend_on_nothing_but_seed_and_position(cluster, tmp_path_factory):
    serial = pmap(draw, range(12), seed=5)
    assert len({number for row in serial for number in row}) == 36
    add_workers(2)
    for batch_size in ("auto", 1, 5):
        assert pmap(draw, range(12), seed=5, batch_size=batch_size) == serial
    assert sorted(pimap(draw, iter(range(12)), seed=5, ordered=False)) == sorted(serial)
    for failure in (lambda: 1 / 0, die):
        assert pmap(fails_once(tmp_path_factory.mktemp("seen"), failure), range(12), seed=5, retries=1) == serial
    assert not set(pmap(draw, range(12), seed=6)) & set(serial)


def test_an_inline_map_leaves_its_callers_generators_alone(cluster):
    def outer(index, nested):
        if nested:
            pmap(draw, range(3), seed=1)
        return draw(index)

    assert pmap(outer, range(3), [True] * 3, seed=5) == pmap(outer, range(3), [False] * 3, seed=5)


def test_without_a_seed_workers_draw_different_numbers(pair):
    for sample in (lambda: random.random(), lambda: np.random.random()):
        assert len({remote_call_fetch(sample, worker) for worker in (2, 3)}) == 2
    with pytest.raises(WorkersError, match="seed="):
        pmap(draw, range(2))
