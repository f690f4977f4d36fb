"""The whole batch script, run as a scheduler would run it."""

import subprocess
import sys
from dataclasses import replace

import pytest

from managers import PBSManager, SlurmManager, from_queue
from tests.managers.queues.support import templated

SECRET = "the cookie"
TRACING = [
    "#!/bin/bash -v\n{}",
    "#!/bin/sh -xv\n{}",
    "set -v\n{}",
    "set -x\n{}",
    "set -o verbose\nif true; then\n{}\nfi",
    "#!/bin/sh\nset -e -xv\n(\n{}\n)",
    "set -xv\nexport SHELLOPTS\n{}",
]


def printed(manager, folder):
    """All that the job prints, in its log or before that is open. Its worker prints the size of its input."""
    request = replace(manager.sample_request(), args=("-c", "print('read', len(input()))"), secret=SECRET)
    job = manager.worker_job(request, "address", f"{folder}/job")
    script = folder / "script"
    script.write_text(manager.compose(job, None, ""))
    script.chmod(0o700)
    done = subprocess.run([script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True)
    return done.stdout + (folder / job.log_path()).read_text()


@pytest.mark.parametrize("text", TRACING)
@pytest.mark.parametrize("env", [{}, {"LIKE_A_DIRECTIVE": "\n#PBS -x"}], ids=["plain", "shielded"])
def test_a_tracing_template_does_not_print_the_secret(tmp_path, text, env):
    manager = PBSManager(python=sys.executable, env=env, template=lambda job, command: text.format(command))
    log = printed(manager, tmp_path)
    assert f"read {len(SECRET)}" in log and SECRET not in log


@pytest.mark.parametrize("text", TRACING)
def test_nor_does_one_in_a_queue_file(queue_file, tmp_path, text):
    templated(queue_file, text.format("{{command}}"))
    log = printed(from_queue("q", python=sys.executable), tmp_path)
    assert f"read {len(SECRET)}" in log and SECRET not in log


@pytest.mark.parametrize("text", ["true", "{0}\n{0}", "#!/bin/bash\n# {0}\ntrue"])
def test_a_template_must_run_the_command_once(text):
    with pytest.raises(ValueError, match="exactly once"):
        SlurmManager(1, "sbatch", template=lambda job, command: text.format(command)).script()
