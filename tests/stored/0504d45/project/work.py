"""The script's side of that project. Both make.py and the tests run it, followed by lines of their own."""

import functools
import os

import model

import workers
from managers import LocalManager

OFFSET = 100
model.SETTINGS["scale"] = 10
os.environ["SAMPLE_MODE"] = "exact"


def shifted(x):
    return model.fit(x, OFFSET)


def journaled(count):
    """Three maps in two journals: of the script's function, and seeded with two values of a bound argument."""
    bound = [functools.partial(model.fit, offset=offset) for offset in (1, 2)]
    seeded = [workers.pmap(f, range(count), journal="journals/bound", seed=7) for f in bound]
    return [workers.pmap(shifted, range(count), journal="journals/script"), *seeded]


def submitted():
    registry, manager = workers.Registry("runs"), LocalManager(1)
    fits = registry.map(manager, shifted, range(3), name="fits", chunk_size=2)
    training = registry.map(manager, model.train, [1, 2], name="training")
    return fits, training, registry.run(manager, "echo after", name="command", after=fits)


def named_fits():
    return workers.pmap(shifted, range(3), name="fits")


def named_training(**options):
    return workers.pmap(model.train, [1, 2], name="training", **options)
