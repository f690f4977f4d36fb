"""List the queues that from_queue can find, and check each. The primary one has a star."""

import argparse
import sys

from managers.queues import remote
from managers.queues.files import Queue, all_queues
from managers.queues.limits import Incomplete, Limits, gibibytes
from managers.queues.recipe import Recipe
from managers.units import clock
from workers.cli.output import print_table
from workers.cli.targets import add_config

add_arguments = add_config


def run(arguments: argparse.Namespace) -> int:
    queues = all_queues(arguments.config, required=True)
    primary = next((queue for queue in queues if queue.primary and queue.in_primary_cluster), None)
    rows, notes, mistakes = [], [], []
    for queue in queues:
        try:
            limits, its_notes = _check(queue)
            cells = [*_limit_cells(limits), _description(queue)]
            notes += [f"note: {note}" for note in its_notes]
        except ValueError as error:
            cells = ["", "", "", "(has a mistake)"]
            mistakes.append(f"mistake: {error}")
        rows.append([queue.full_name + "*" * (queue is primary), queue.type, *cells, queue.entry.file])
    print_table(["QUEUE", "TYPE", "CORES", "TIME", "MEMORY", "DESCRIPTION", "FILE"], rows)
    sys.stdout.flush()
    for line in dict.fromkeys(notes + mistakes):
        print(line, file=sys.stderr)
    return 1 if mistakes else 0


def _check(queue: Queue) -> tuple[Limits, list[str]]:
    if queue.type == "REMOTE":  # the rest is on its host, and a list should not log in anywhere
        remote.login_options(queue)
        return Limits.of(queue), remote.unused_credentials(queue)
    recipe = Recipe(queue)
    try:
        recipe.manager(None, {})
    except Incomplete as error:
        return recipe.limits[0], [*recipe.notes, str(error)]
    return recipe.limits[0], recipe.notes


def _limit_cells(limits: Limits) -> list[str]:
    cores = f"{limits.cores_min or 1}-{limits.cores_max or ''}" if limits.cores_min or limits.cores_max else ""
    memory = gibibytes(limits.memory) + "/core" * limits.per_core if limits.memory else limits.memory_text
    return [cores, clock(limits.seconds) if limits.seconds else "", memory]


def _description(queue: Queue) -> str:
    given = queue.setting("description")
    return " ".join(given.text().split()) if given else ""
