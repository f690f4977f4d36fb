"""One map across local, SSH and Slurm workers, with code that only the driver has."""

import os

from tests.fixtures.far import make_venv
from tests.support import run_script

SCRIPT = """
    import importlib.util, os, pathlib, socket, sys
    from managers import SlurmManager, SSHManager
    from workers import RemoteChannel, add_workers, pmap, remote_call_fetch

    pathlib.Path("helper").mkdir()
    pathlib.Path("helper/__init__.py").write_text('''
    import socket, time
    from workers import add_workers
    from managers import SlurmManager

    def work(x, arrived, everyone):
        from .lazy import square
        arrived.put(x)
        everyone.peek()  # no worker can take a second item before each has one
        return square(x), socket.gethostname()
    ''')
    pathlib.Path("helper/lazy.py").write_text("def square(x): return x * x")
    sys.path.insert(0, os.getcwd())
    import helper, threading

    add_workers(1)
    far = [
        *add_workers(SlurmManager(2, cpus=8, python={python!r}, options=["--exclude=n3"])),
        *add_workers(SSHManager(["testhost"], ssh_config={config!r}, python={python!r})),
    ]
    for id in far:
        assert not remote_call_fetch(os.path.exists, id, helper.__file__)
        assert remote_call_fetch(importlib.util.find_spec, id, "asyncssh") is None

    arrived, everyone = RemoteChannel(100), RemoteChannel()
    threading.Thread(target=lambda: everyone.put([arrived.take() for _ in range(4)]), daemon=True).start()
    squares, hosts = zip(*pmap(lambda x: helper.work(x, arrived, everyone), range(40), batch_size=1))
    assert squares == tuple(x * x for x in range(40))
    print(*sorted(set(hosts)))
"""


def test_one_map_runs_on_local_ssh_and_slurm_workers(slurm_netns, start_sshd, tmp_path):
    lab = slurm_netns
    python, _ = make_venv(tmp_path / "venv")
    sshd = start_sshd(prefix=lab.on("n3"), address=lab.run("getent", "hosts", "n3").split()[0])
    private = lab.scratch / tmp_path.name
    lab.run("mkdir", private)
    done = run_script(
        tmp_path,
        SCRIPT.format(python=str(python), config=str(sshd.config)),
        prefix=[*lab.prefix, "env", f"--chdir={private}"],
        env=os.environ | {"HOME": str(private), "TMPDIR": str(tmp_path)},
    )
    assert done.stdout == "login n1 n2 n3\n"
    lab.wait_until_empty()
