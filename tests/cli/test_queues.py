"""`workers queues` and `workers script`."""

import pytest

from tests.cli.support import workers
from tests.managers.queues.support import templated


def test_queues_are_listed_and_checked(queue_file):
    assert "No queue.yaml" in workers("queues", status=1).stderr
    queue_file("#SBATCH --mem={{memory_max}}G\n{{command}}", "big.sh")
    path = queue_file("""
        queue_type: SLURM
        queue_primary: cpu
        queues:
          cpu: {cores_max: 64, run_time_max: 7200, memory_max: 128G, description: Most work}
          big: {script: big.sh}
          gpu: {partiton: gpu}
    """)
    done = workers("queues", status=1)
    assert done.stdout.splitlines()[1].split() == f"cpu* SLURM 1-64 02:00:00 128G Most work {path}".split()
    assert done.stderr.splitlines() == [
        f"note: {path.parent}/big.sh, line 1: this line needs memory=.",
        f"mistake: {path}, line 6: partiton: unknown key. Did you mean 'partition'?",
    ]


@pytest.mark.slow
def test_the_script_is_shown(queue_file):
    templated(queue_file)
    shown = workers("script", "q", "-n", 4, "-o", "cpus=2", "-o", "comment=mine", "-o", "env=A=b=c").stdout
    assert {"#SBATCH --comment=mine", "#SBATCH --ntasks=4", "#SBATCH --cpus-per-task=2"} <= set(shown.splitlines())
    assert "A=b=c" in shown
    assert "--time=5" in workers("script", "slurm", "-o", "time=5m").stdout
    assert "more than the 24" in workers("script", "q", "-n", 25, status=1).stderr
    assert "Did you mean 'time'" in workers("script", "q", "-o", "tme=5m", status=1).stderr
    assert "submits no script" in workers("script", "local", status=1).stderr
    assert "Did you mean the manager 'slurm'?" in workers("script", "slrum", status=1).stderr


def test_a_variable_from_the_command_line_means_what_it_looks_like(queue_file):
    templated(queue_file, "echo [{{ 'on' if big_node else 'off' }} {{ count + 1 }}]\n{{command}}", "count: 1")
    assert "echo [off 3]" in workers("script", "q", "-o", "big-node=false", "-o", "count=2").stdout
