"""pysqa's other types: SGE on a real Grid Engine, TORQUE, LSF and FLUX on stand-ins."""

import os

import pytest

from managers import from_queue
from tests.fixtures.schedulers import with_real
from workers import Cluster, add_workers, everywhere

DIRECTIVES = {
    "SGE": "#$ -N {{job_name}}\n#$ -wd {{working_directory}}\n#$ -pe smp {{cores}}\n#$ -l h_rt={{run_time_max}}\n"
    "#$ -o time.out\n#$ -e error.out",
    "TORQUE": "#PBS -N {{job_name}}\n#PBS -l nodes=1:ppn={{cores}}\n#PBS -l walltime={{run_time_max}}",
    "LSF": "#BSUB -J {{job_name}}\n#BSUB -o time.out\n#BSUB -n {{cores}}\n#BSUB -cwd {{working_directory}}",
    "FLUX": "# flux: --job-name={{job_name}}\n# flux: --env=CORES={{cores}}\n# flux: --output=time.out\n"
    "# flux: --error=error.out\n# flux: -n {{cores}}\n# flux: -t {{ [1, run_time_max // 60]|max }}",
}


@pytest.mark.parametrize(
    ("kind", "system"),
    [
        pytest.param("SGE", "gridengine", marks=pytest.mark.long),
        ("TORQUE", "torque"),
        ("LSF", "lsf"),
        *(("FLUX", system) for system in with_real("flux")),
    ],
)
def test_a_template_starts_workers(queue_file, request, kind, system):
    request.getfixturevalue(system)
    queue_file(f"#!/bin/bash\n{DIRECTIVES[kind]}\n\nexport CORES={{{{cores}}}}\n{{{{command}}}}\n", "job.sh")
    queue_file(f"queue_type: {kind}\nqueues:\n  q: {{cores_max: 4, run_time_max: 600, script: job.sh}}")
    with Cluster():
        add_workers(from_queue("q", 2))
        assert list(everywhere(os.getenv, "CORES").values()) == ["1", "1"]
