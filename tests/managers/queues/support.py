"""Queue files in the manner of pysqa's users."""

TEMPLATE = """\
#!/bin/bash
#SBATCH --output=time.out
#SBATCH --job-name={{job_name}}
#SBATCH --chdir={{working_directory}}
#SBATCH --partition=main
{%- if comment %}
#SBATCH --comment={{comment}}
{%- endif %}
{%- if run_time_max %}
#SBATCH --time={{ [1, run_time_max // 60]|max }}
{%- endif %}
{%- if dependency_list %}
#SBATCH --dependency=afterok:{{ dependency_list | join(',') }}
{%- endif %}
{%- if memory_max %}
#SBATCH --mem={{memory_max}}G
{%- endif %}
#SBATCH --ntasks={{cores}}

{{command}}
"""


def slurm_file(queue, top=""):
    """With one queue, `q`, whose keys start on line 4."""
    lines = "".join(f"    {line}\n" for line in queue.splitlines())
    return f"queue_type: SLURM\nqueues:\n  q:\n{lines}{top}"


def templated(queue_file, template=TEMPLATE, keys="cores_max: 24\nrun_time_max: 1800"):
    queue_file(template, "job.sh")
    return queue_file(slurm_file(f"script: job.sh\n{keys}"))
