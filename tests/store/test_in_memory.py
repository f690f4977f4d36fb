"""The parts of the store and the map engine that have no I/O, and the readers on damaged bytes."""

import collections
import io
import random

import pytest

from workers.errors import WorkerLost
from workers.evidence.catalogue import Catalogue, is_among, packed
from workers.maps.engine import Batch, MapEngine, Span
from workers.maps.sizing import Sizer
from workers.protocol.calls import CallSpec, Fault
from workers.store import results
from workers.store.index import NONE, Index, Judgement, Matcher
from workers.store.results import Done, ResultWriter, Scan


def key(number):
    return number.to_bytes(16)


def block(catalogue, numbers, file=1):
    done = Done(list(map(key, numbers)), range(len(numbers)), [1.0] * len(numbers), [b"t"] * len(numbers))
    places = [[file] * len(numbers), range(len(numbers)), [1] * len(numbers), [0] * len(numbers)]
    return results.BLOCK, results.block_of(b"run", catalogue, done, places)


def test_evidence_is_what_ran_and_all_that_a_cache_can_reach():
    leads = {"f()": ["rare()", "cache()", "log()"], "rare()": ["TOL"], "cache()": ["slow()"], "log()": ["format()"]}
    optional = ["f()", "rare()", "slow()", "log()", "format()"]
    catalogue = Catalogue("f", {}, leads, ["f()"], optional, ["cache()"])
    assert catalogue.counted(["f()"]) == {"f()", "cache()", "slow()"}
    assert catalogue.counted(["f()", "rare()"]) - catalogue.counted(["f()"]) == {"rare()", "TOL"}
    assert catalogue.counted(None) == {*leads, *optional, "TOL"}
    assert catalogue.counted(["f()", "log()", "format()"], ignored=["log()"]) == catalogue.counted(["f()"])


def test_a_name_to_ignore_is_matched_by_whole_words():
    labels = ["model:RATE", "model:RATES", "__main__:RATE", "model:Net.step()", "$RATE", "file data/RATE"]
    assert [is_among(label, ["RATE", "Net"]) for label in labels] == [True, False, True, True, True, False]


@pytest.mark.parametrize("seed", range(30))
def test_each_good_result_is_given_once_and_no_other_ever(seed):
    rng, index = random.Random(seed), Index()
    verdicts = {b"good": Judgement(), b"also": Judgement(), b"old": Judgement(["RATE"]), b"other": Judgement(None)}
    index.add(block(rng.choice(list(verdicts)), rng.choices(range(12), k=5), file) for file in range(6))
    matcher = Matcher(index, lambda numbers: {number: verdicts[index.versions[number][0]] for number in numbers})
    wanted, given = rng.choices(range(14), k=20), []
    for start in range(0, 20, 4):
        keys = list(map(key, wanted[start : start + 4]))
        found = matcher.match(range(start, start + 4), keys)
        assert all(index.key(row) == keys[at] for at, row in enumerate(found.rows) if row != NONE)
        assert all(index.versions[index.version_of[row]][0] == b"old" for row in found.stale.values())
        given += [row for row in found.rows if row != NONE]
    good = [row for row in range(len(index)) if verdicts[index.versions[index.version_of[row]][0]] == Judgement()]
    available = collections.Counter(map(index.key, good)) & collections.Counter(map(key, wanted))
    assert len(set(given)) == len(given) == available.total() and set(given) <= set(good)


def test_damage_to_any_byte_costs_at_most_one_item_and_never_gives_a_wrong_value(tmp_path):
    writer, values = ResultWriter(str(tmp_path / "file"), 1), [b"value %d" % number for number in range(6)]
    writer.note((results.CATALOGUE, catalogue := packed(Catalogue("f"))))
    for numbers in (range(3), range(3, 6)):
        places = writer.add_values([values[number] for number in numbers])
        done = Done(list(map(key, numbers)), numbers, [1.0] * 3, [b"t"] * 3)
        writer.note((results.BLOCK, results.block_of(b"run", catalogue[0], done, places)))
    writer.file.close()
    whole = (tmp_path / "file").read_bytes()

    def read(data):
        (index := Index()).add(Scan(file := io.BytesIO(data), "file"))
        rows = range(len(index)) if catalogue[0] in index.catalogues else ()
        found = results.read_values(file, index.places(rows)[1:]) if rows else []
        assert all(value in (None, values[int.from_bytes(index.key(row))]) for row, value in enumerate(found))
        return len(found) - found.count(None)

    assert read(whole) == 6
    for at in range(len(whole)):
        assert read(whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]) >= 5
        assert read(whole[:at]) in (0, 3, 6)


class Engine(MapEngine):
    retries = 2

    def __init__(self):
        super().__init__()
        self.sizer, self.ended, self.now = Sizer(lambda: (2, 0.01), {}, None, None, None), [], 0

    def decide_on(self, item, error, *, may_retry):
        self.retry_at(self.now + 3, item) if may_retry else self.ended.extend(item.indices)

    def cannot_run(self, batch, error):
        self.run_later(batch.span)


@pytest.mark.parametrize("seed", range(50))
def test_every_item_ends_once_whatever_becomes_of_its_batches(seed):
    rng, engine = random.Random(seed), Engine()
    engine.run_later(Span(range(40), range(40)))
    while engine.out or engine.again or engine.delayed:
        engine.now += 1
        engine.release_retries(engine.now)
        while engine.again and engine.has_room:
            span = engine.take_again(rng.randint(1, 6))
            engine.out.add(Batch(engine.with_history(CallSpec(b"", b""), span), span))
        assert len(engine.out) <= engine.sizer.window and engine.left == sum(len(one.items) for one in engine.again)
        if not engine.out:
            continue
        batch = rng.choice(sorted(engine.out, key=lambda one: one.number))
        size, event = len(batch.span.items), rng.random()
        if event < 0.1:
            engine.on_shortened(batch, rng.randint(1, size))
        elif event < 0.3:
            fault = rng.choice([Fault.NOBODY, Fault.SUSPECT, Fault.CRASH, Fault.TIMEOUT, Fault.FINAL])
            engine.on_loss(batch, WorkerLost("lost"), fault, rng.randrange(-1, size))
        else:
            engine.answered(batch, ran := rng.randint(1, size), 0.001, 10)
            errors = {at: rng.choice([None, ValueError()]) for at in range(ran) if rng.random() < 0.3}
            engine.ended += [index for at, index in enumerate(batch.span.indices[:ran]) if at not in errors]
            engine.note_errors(batch, errors.items())
    assert sorted(engine.ended) == list(range(40))
