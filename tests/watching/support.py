"""Work that stays where it is, and what a test sees of it."""

import json
import os
import time

from tests.cli.support import workers
from tests.support import wait_until
from workers import worker_stacks


def spin(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass


def until_exists(path):
    while not os.path.exists(path):
        time.sleep(0.05)


def stacks_with(words):
    return wait_until(lambda: words in (text := worker_stacks()) and text, what=f"{words!r} in the stacks")


def top(*words):
    """Of the cluster of this process."""
    return json.loads(workers("top", *(words or [os.getpid()]), "--json").stdout)
