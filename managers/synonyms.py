"""Hints for an unknown option: what submitit, Dask, pysqa, multiprocessing and the schedulers call ours."""

import difflib
import re
from collections.abc import Collection

_OUR_NAMES = {
    "cpus": "cpus_per_task cores ncpus num_cpus cpu job_cpu threads threads_per_worker nthreads",
    "gpus": "gpus_per_node gpus_per_task gres ngpus num_gpus gpu",
    "memory": "mem mem_gb mem_per_cpu mem_per_gpu job_mem memory_limit memory_max ram",
    "time": "timeout_min walltime wall_time time_limit timelimit runtime run_time_max",
    "partition": "queue",
    "account": "project",
    "options": "additional_parameters job_extra_directives job_extra srun_args extra resource_spec flags",
    "setup": "job_script_prologue env_extra modules prologue",
    "max_calls": "maxtasksperchild max_tasks_per_child",
    "cwd": "chdir working_directory workdir",
    "ssh_config": "config",
    "env": "environment export",
}
_EXAMPLES = {"memory": "'4G'", "time": "'30m'", "options": "['--constraint=fast']", "gpus": "1"}
_COUNTS = "n_workers num_workers workers max_workers processes n_jobs jobs tasks ntasks tasks_per_node ntasks_per_node"
_FLAGS = "constraint exclude exclusive nodelist reservation comment mail_type mail_user dependency wckey"
_ADVICE = {
    "folder log_directory output": "Logs go to Cluster(log_dir=...), and detached jobs to Registry(folder).",
    "interface": "Workers find their way by themselves. To choose, use Cluster(listen=...).",
    "initializer initargs": "To set workers up, call everywhere(f, *args).",
    "array_parallelism": "Pass max_running= to Registry.map.",
    "name job_name": "Workers' jobs are named by themselves. A detached job takes name= when it is submitted.",
}


def resource_named(word: str) -> str:
    """Our name for the resource that others ask for with this word, or else nothing."""
    return next((ours for ours in ("cpus", "gpus", "memory", "time") if word in _OUR_NAMES[ours].split()), "")


def unknown_option(subject: str, word: str, known: Collection[str], with_eight: str) -> TypeError:
    """The error for an unknown option. `with_eight` is the call that asks `subject` for eight workers."""
    sentences = [f"{subject} has no option {word!r}.", advice(word, known, with_eight), f"It takes {', '.join(known)}."]
    return TypeError(" ".join(filter(None, sentences)))


def advice(word: str, known: Collection[str], with_eight: str = "") -> str:
    """Our name for another library's option, or what to do in its place, or else the nearest known one, if any."""
    word = re.sub(r"^slurm_", "", word)
    for ours, theirs in _OUR_NAMES.items():
        if word in (ours, *theirs.split()) and ours in known:
            example = f", as in {ours}={_EXAMPLES[ours]}" if ours in _EXAMPLES else ""
            return f"Did you mean {ours!r}{example}?" + " It is for each worker." * (ours in ("cpus", "gpus", "memory"))
    if word in (*_COUNTS.split(), "nodes"):
        flag = " To fix the number of nodes too, add options='--nodes=2'." * (word == "nodes" and "qos" in known)
        return f"Ask for workers, with their number first: {with_eight}.{flag}"
    if word in _FLAGS.split() and "qos" in known:
        return f"Pass it as a flag: options=['--{word.replace('_', '-')}{'=...' * (word != 'exclusive')}']."
    for words, text in _ADVICE.items():
        if word in words.split():
            return text
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {by_lower_case[near[0]]!r}?" if near else ""
