"""What other users can read of a registry or a journal, and what a job's text can do to a terminal."""

import csv
import io
import json
import os
import sys

import pytest

from managers import LocalManager
from tests.cli.support import workers
from tests.jobs.support import PATIENCE
from tests.support import require, run_script

SUBMIT = """
    import os, sys, workers, managers, settings
    os.umask(0o022)
    TOKEN, settings.token, os.environ["TOKEN"] = "secret-global", "secret-module", "secret-variable."
    sys.argv.append("secret-argv")

    def fit(x):
        workers.save_checkpoint("secret-checkpoint")
        print("fitting")
        return len(TOKEN + settings.token) // len(x)

    registry = workers.Registry("runs")
    manager = managers.LocalManager(1, include=".env", env={"KEY": "secret-manager"})
    job = registry.map(manager, fit, ["secret-input", ""], name="fits")
    job.wait()
    job.resubmit(code="current").wait()
    registry.run(manager, "KEY=secret-command false").wait()
    workers.pmap(lambda _: lambda: TOKEN, [1], journal="journal")
"""
AS_ANOTHER_USER = """
    import contextlib, os, pathlib, re, workers, managers

    def read():
        found = set()
        for folder, _, names in [*os.walk("runs"), *os.walk("journal")]:
            for name in names:
                with contextlib.suppress(PermissionError):
                    found.update(re.findall(rb"secret-[a-z]+", pathlib.Path(folder, name).read_bytes()))
        return " ".join(sorted(word.decode().removeprefix("secret-") for word in found))

    def look():
        registry = workers.Registry("/proc/self/cwd/runs")  # past the test's own private folders
        try:
            return len(registry.status()), registry["fits"].results(), registry["fits"].logs(0)
        except KeyError as error:
            return error

    look()  # that user may not be able to import from this Python
    os.setgroups([]), os.setuid(65534)
    print(read(), look(), sep="\\n")
"""


@pytest.mark.slow
def test_a_registry_is_private_until_its_owner_shares_it(registry, tmp_path):
    require(sys.platform == "linux" and os.geteuid() == 0, "becoming another user needs root")
    tmp_path.chmod(0o755)
    for name, text in {"settings.py": "token = None", "unused.py": "'secret-unused'", ".env": "secret-file"}.items():
        (tmp_path / name).write_text(text)
    run_script(tmp_path, SUBMIT)
    assert "secret" not in "".join(os.listdir("runs/jobs"))

    def seen_by_the_group():
        return run_script(tmp_path, AS_ANOTHER_USER).stdout.splitlines()

    secrets, job = seen_by_the_group()
    assert not secrets and "You may not read jobs/" in job and "chmod g+rx" in job
    assert os.system("chmod g+rx runs/jobs/fits") == 0
    assert seen_by_the_group() == ["", "(1, {0: 2}, 'fitting\\n')"]
    assert os.system("chmod -R g+rX runs") == 0
    secrets, job = seen_by_the_group()
    assert secrets == "argv checkpoint command file global input manager module unused variable"
    assert job == "(2, {0: 2}, 'fitting\\n')"


HOSTILE = "a\x1b]0;title\x07\x9b2J\rb\u202e"


class Shown:
    def __repr__(self):
        return HOSTILE


def hostile(item, fails):
    print(HOSTILE)
    if fails:
        raise ValueError(f"{HOSTILE}\nnext line")
    return item


@pytest.mark.slow
def test_the_command_shows_what_a_job_wrote_as_text(registry):
    items = [Shown(), HOSTILE, {HOSTILE: [HOSTILE]}, Shown()]
    registry.map(LocalManager(1), hostile, items, [True, False, False, False], name="job", chunk_size=9).wait(PATIENCE)

    def shown(*words, **options):
        done = workers("jobs", registry.folder, *words, **options)
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
        assert "1b]0;title" in done.stdout + done.stderr
        return done.stdout

    shown()
    shown("list", "job")
    shown("wait", "job", status=1)
    shown("logs", "job", "--search", "title")
    assert "ValueError: a\\x1b]0;title\\x07\\x9b2J\\rb\\u202e\nnext line" in shown("errors")
    assert json.loads(shown("results", "job", "--json"))[1]["result"] == HOSTILE
    rows = list(csv.DictReader(io.StringIO(shown("results", "job"))))
    assert json.loads(rows[2]["result"]) == items[2]
    assert "\x1b" in workers("jobs", registry.folder, "logs", "job").stdout
    debugged = workers("jobs", registry.folder, "debug", "job", status=1, input="continue\nquit\n")
    assert "ValueError: a\\x1b" in debugged.stdout and "ValueError: a\\x1b" in debugged.stderr
