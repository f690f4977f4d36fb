"""From a laptop that shares no folder with its workers: through real sshd, to real Slurm and between hosts."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from managers import SSHManager
from tests.files.support import run_in
from tests.support import require, run_script, wait_until
from workers import ANY, Cluster, File

EXAMPLE = Path(__file__).parents[2] / "examples" / "sweep.py"


@pytest.fixture
def laptop(tmp_path, slurm, start_sshd, monkeypatch):
    """Gives the prefix of a command that runs in a folder which nobody else sees, and the sshd of the login node."""
    sshd = start_sshd(env=slurm.env | {"XDG_STATE_HOME": tmp_path / "state"}, prefix=slurm.prefix)
    monkeypatch.setenv("SLURM_CONF", os.devnull)
    for name in ("real", "laptop"):
        (tmp_path / name).mkdir()
    hide = shlex.join(["mount", "--bind", str(tmp_path / "real"), str(tmp_path / "laptop")])
    enter = f'{hide} && cd {shlex.quote(str(tmp_path / "laptop"))} && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", enter, "sh"], sshd


def test_the_example_sweeps_a_compiled_program(laptop, tmp_path):
    require(shutil.which("cc"), "needs a C compiler")
    prefix, sshd = laptop

    def sweep():
        argv = [*prefix, sys.executable, EXAMPLE, "--slurm", "--via", sshd.host, "--ssh-config", sshd.config]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return [float(word) for word in done.stdout.splitlines()[3].split()]

    assert sweep() == pytest.approx([1, 10, 2], rel=0.01)  # at resonance, the amplitude is 1 / damping
    kept = (tmp_path / "real/runs/light-1.0").stat().st_ino
    (tmp_path / "real/heavy.in").write_text("damping 0.25")
    assert sweep() == pytest.approx([1, 10, 4], rel=0.01)
    assert (tmp_path / "real/runs/light-1.0").stat().st_ino == kept and not os.listdir(tmp_path / "laptop")


@pytest.mark.parametrize(
    "way",
    [
        "with attach('files', **login) as cluster:\n"
        "    try: add_workers(SlurmManager(1)), pmap(*work, folder='runs/{}', name='map')\n"
        "    finally: cluster.close()",
        "Registry('jobs', **login).map(SlurmManager(), *work, folder='runs/{}').result()",
    ],
    ids=["named", "job"],
)
def test_files_wait_on_the_login_node(laptop, tmp_path, way):
    prefix, sshd = laptop
    (tmp_path / "real/mesh").write_bytes(mesh := os.urandom(10_000_000))
    source = f"""
from managers import SlurmManager
from workers import *
login = dict(via={sshd.host!r}, ssh_config={str(sshd.config)!r})
work = Command("cat mesh mesh > twice; echo {{}}", files=["mesh"]), ["é"]
{way}
"""
    run_script(tmp_path, source, prefix=prefix)
    assert (tmp_path / "real/runs/é/twice").read_bytes() == mesh * 2


def test_a_file_leaves_the_script_once_and_spreads_from_host_to_host(hosts):
    hosts.lay(3)
    hosts.run("""
        import hashlib, pathlib
        for host in ("n1", "n2", "n3"):  # each has its own temporary folder, and none sees the script's files
            python, here = pathlib.Path(f"python-on-{host}"), os.getcwd()
            hide = f"unshare --mount sh -c 'mount -t tmpfs none {here}/inputs; exec \\"$@\\"' sh"
            python.write_text(python.read_text().replace("--wd=.", f"--wd=. {hide} env TMPDIR={here}/{host}"))
        os.mkdir("inputs")
        pathlib.Path("inputs/mesh").write_bytes(mesh := os.urandom(40 * MIB))
        workers, before = start("n1", "n1", "n2", "n3"), traffic("desk")[1]
        digest = lambda file: hashlib.sha256(file.read_bytes()).digest()
        assert on_each(workers, digest, File("inputs/mesh")) == [hashlib.sha256(mesh).digest()] * 4
        assert 40 < traffic("desk")[1] - before < 45 and 40 < traffic("n1")[0] < 45
    """)  # fmt: skip


def test_a_transfer_goes_on_when_its_login_is_cut(start_sshd, tmp_path, monkeypatch):
    sshd = start_sshd()
    monkeypatch.chdir(tmp_path)
    (sshd.home / "out").write_bytes(data := os.urandom(1 << 20) * 200)
    with Cluster() as cluster:
        cluster.add_workers(SSHManager(sshd.host, ssh_config=sshd.config, python=sys.executable, cwd=sshd.home))
        future = cluster.remote_call(File, ANY, "out")
        draft = wait_until(lambda: next((one for one in tmp_path.glob(".draft*") if one.stat().st_size), None))
        sshd.drop_logins()
        assert draft.stat().st_size < len(data) and not (tmp_path / "out").exists()
        assert future.result(60).read_bytes() == data and sshd.logins() == 2


@pytest.mark.slow
@pytest.mark.parametrize("way", ["far", "named", "job"])
def test_large_outputs_and_many_files_take_little_memory(project, way):
    """WORKERS_TEST_MIB=5120 tries it at full size."""
    run_in(project, way, f"""
        import psutil, threading
        peaks, done = {{}}, threading.Event()

        def watch():
            while not done.wait(0.1):
                for one in psutil.process_iter():
                    with contextlib.suppress(psutil.Error):
                        if one.environ().get("TMPDIR") == os.environ["TMPDIR"]:
                            peaks[one.pid] = max(peaks.get(one.pid, 0), one.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        size = {os.environ.get("WORKERS_TEST_MIB", "300")}
        lines = [f"head -c {{size}}M /dev/zero > large", "seq 20000 | split -l 1 -a 5"]
        run(Command("sh -c {{}}"), lines, folder="runs/{{index}}")
        done.set()
        assert os.path.getsize("runs/0/large") == size << 20 and len(os.listdir("runs/1")) == 20_002
        assert len(peaks) > 3 and max(peaks.values()) < 200e6, peaks
        __import__("shutil").rmtree("runs")
    """)  # fmt: skip
