"""The project whose work is stored beside it. The stored digests are of this code, so leave it as it is."""

import os

from workers import load_checkpoint, save_checkpoint

SETTINGS = {"scale": 1}


class Fit:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value


def note(run):
    with open("ran", "a") as file:
        print(run, file=file)


def fit(x, offset=0):
    note(f"fit-{x}")
    return Fit(x * SETTINGS["scale"] + offset)


def train(x):
    """Item 2 stops after its checkpoint, until the file `mended` exists."""
    done = load_checkpoint([])
    for step in range(len(done), 2):
        if step == 1 and x == 2 and not os.path.exists("mended"):
            raise RuntimeError("not mended")
        note(f"train-{x}-{step}")
        save_checkpoint(done := [*done, Fit(x * SETTINGS["scale"] + step)])
    print("trained", x)
    return [one.value for one in done], os.environ.get("SAMPLE_MODE")
