"""Nodes with their own networks and folders, and a login node behind a firewall."""

import os
import sys

from tests.managers.slurm.support import modes
from tests.support import run_script


def run_on_login(lab, tmp_path, source):
    """Its home and its working folder exist on no node."""
    private = lab.scratch / tmp_path.name
    lab.run("mkdir", private)
    prefix = [*lab.prefix, "env", f"--chdir={private}"]
    return run_script(tmp_path, source, prefix=prefix, env=os.environ | {"HOME": str(private)}).stdout


HOSTS = """
    import socket, time
    from managers import SlurmManager
    from workers import add_workers, pmap, remote_call_fetch
    began = time.monotonic()
    ids = add_workers(SlurmManager(3, "{mode}", cpus=8))
    assert time.monotonic() - began < 20
    assert pmap(abs, range(-20, 0)) == list(range(20, 0, -1))
    print(*sorted(remote_call_fetch(socket.gethostname, id) for id in ids))
"""


@modes("array", "srun", "sbatch")
def test_no_folder_is_shared(slurm_netns, tmp_path, mode):
    assert run_on_login(slurm_netns, tmp_path, HOSTS.format(mode=mode)) == "n1 n2 n3\n"
    slurm_netns.wait_until_empty()


@modes("sbatch", "srun", "array")
def test_the_driver_dials_workers_that_cannot_reach_it(slurm_firewall, tmp_path, mode):
    assert run_on_login(slurm_firewall, tmp_path, HOSTS.format(mode=mode)) == "n1 n2 n3\n"
    slurm_firewall.wait_until_empty()


@modes("sbatch", "array")
def test_a_failure_is_explained_though_its_log_stays_on_the_node(slurm_netns, tmp_path, mode):
    source = f"""
        import os
        from managers import SlurmManager
        from workers import LaunchError, add_workers
        os.symlink({sys.executable!r}, "python")
        for options in {{"setup": "true\\nls /nope"}}, {{"cwd": os.getcwd()}}, {{"python": os.path.abspath("python")}}:
            try:
                add_workers(SlurmManager(2, "{mode}", **options))
            except LaunchError as error:
                print(error, end="\\0")
    """
    errors = run_on_login(slurm_netns, tmp_path, source).split("\0")[:-1]
    for error, cause in zip(errors, ["setup line 2 failed: ls /nope", "working folder", "interpreter"], strict=True):
        for text in (cause, "exit code", "stayed on n"):
            assert text in error
