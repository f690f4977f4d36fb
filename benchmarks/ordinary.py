"""Work as scripts really have it: `python -m benchmarks.ordinary PEER CASE WORKERS SIZE [ROW...]`.

As in `measure`, the functions are in `__main__`. SIZE is the percentage of each workload's full size.
"""

import contextlib
import sys
from dataclasses import dataclass

import numpy

from benchmarks.measure import median_seconds, report, worker_pids
from benchmarks.peers import ADAPTERS

UNITS = {"m": 1.0, "km": 1000.0, "mi": 1609.0}
TABLE = MODEL = None


@dataclass
class Particle:
    x: float
    y: float
    mass: float
    name: str


class Scale:
    def __init__(self, unit):
        self.factor = UNITS[unit]

    def of(self, length):
        return self.factor * length


def convert(length):
    return Scale("km").of(length)


def move(particle):
    return Particle(particle.x + 1, particle.y - 1, particle.mass, particle.name)


def norm(vector):
    return float(vector @ vector)


def wave(phase):
    return {"height": numpy.sin(phase), "slope": numpy.cos(phase)}


def total(frame):
    return float(frame["a"].sum())


def brighten(image):
    return image + 1


def tidy(record):
    return {"id": record["id"], "words": len(record["text"].split())}


def announce(number):
    print("item", number)
    return number


def refuse(number):
    raise ValueError(number)


def look_up(key):
    return TABLE[key]


def predict(row):
    return int(MODEL.predict(row[None])[0])


def failures(peer, count):
    for number in range(count):
        with contextlib.suppress(ValueError):
            peer.call(refuse, number)
            return False
    return True


def workloads(peer, scaled):
    """Yields a row's name, what to time, and the check of its result. Each is set up only when it is reached."""

    def mapped(function, items, same=lambda ours, theirs: ours == theirs):
        expected = [function(item) for item in items]
        return lambda: peer.map(function, items), lambda results: same(expected, list(results))

    dice, lengths = numpy.random.default_rng(1), range(scaled(3000))
    converted = [convert(length) for length in lengths]
    yield "burst", lambda: peer.calls(convert, lengths), converted.__eq__
    some = lengths[: scaled(500)]
    yield "in-turn", lambda: [peer.call(convert, length) for length in some], converted[: len(some)].__eq__
    particles = [Particle(n, -n, 1.5, f"p{n}") for n in range(scaled(30_000))]
    few = particles[: scaled(1000)]
    yield "arguments", lambda: peer.calls(move, few), list(map(move, few)).__eq__
    yield "dataclasses", *mapped(move, particles)
    yield "arrays", *mapped(norm, [dice.random(100) for _ in range(scaled(20_000))])
    yield "rows", *mapped(norm, dice.random((scaled(20_000), 100)))
    yield "numbers", *mapped(wave, numpy.linspace(0, 1, scaled(20_000)))
    images = [dice.integers(0, 255, (1024, 1024), numpy.uint8) for _ in range(scaled(100))]
    yield "images", *mapped(brighten, images, lambda ours, theirs: all(map(numpy.array_equal, ours, theirs)))
    yield "dicts", *mapped(tidy, [{"id": n, "text": f"record {n} of many"} for n in range(scaled(50_000))])
    numbers = list(range(scaled(10_000)))
    yield "prints", lambda: peer.map(announce, numbers), numbers.__eq__
    yield "raises", lambda: failures(peer, scaled(300)), bool
    if hasattr(peer, "through_a_queue"):
        yield "channel", lambda: peer.through_a_queue(scaled(2000)), list(range(scaled(2000))).__eq__
    import pandas

    frames = [pandas.DataFrame(dice.random((200, 4)), columns=list("abcd")) for _ in range(scaled(500))]
    yield "frames", *mapped(total, frames)


def with_large_globals(peer, scaled):
    """Pool's workers have the globals as they were at the fork, so it cannot take part."""
    global TABLE, MODEL
    dice = numpy.random.default_rng(1)
    TABLE = {f"key{n}": n for n in range(scaled(100_000))}
    keys = list(TABLE)[:40]
    yield "large-dict", lambda: peer.calls(look_up, keys), list(range(len(keys))).__eq__
    from benchmarks import catalogue

    yield "module-table", lambda: peer.calls(catalogue.price_of, keys), list(range(len(keys))).__eq__
    from sklearn.ensemble import RandomForestClassifier

    samples = dice.random((scaled(2000), 10))
    MODEL = RandomForestClassifier(20, random_state=1).fit(samples, samples[:, 0] > dice.random(len(samples)))
    yield "model", lambda: peer.calls(predict, samples[:40]), [predict(row) for row in samples[:40]].__eq__


CASES = {"ordinary": workloads, "globals": with_large_globals}


def main(name, case, count, size, *only):
    peer = ADAPTERS[name](int(count))
    try:
        worker_pids(peer, int(count))
        for row, action, is_right in CASES[case](peer, lambda full: max(full * int(size) // 100, 2)):
            if row in only or not only:
                action()  # the workers import what it needs
                report(row, 1000 * median_seconds(action, is_right, least=3))
    finally:
        peer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
