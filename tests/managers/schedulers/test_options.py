"""Options become the scheduler's own requests, stay text, or are refused."""

import json
import shlex

import pytest

from managers import GridEngineManager, HTCondorManager, LSFManager, MPIManager, PBSManager
from managers.batch import Job
from tests.managers.schedulers.support import AWKWARD
from workers import Cluster, LaunchError, add_workers

ALL = [GridEngineManager, HTCondorManager, LSFManager, PBSManager]
ASKED = {"cpus": 4, "gpus": 2, "memory": "8G", "time": "90m", "account": "lab"}


@pytest.mark.parametrize(
    ("manager", "lines"),
    [
        (GridEngineManager(3, **ASKED), "-pe smp 4|-l h_vmem=2048M|-l gpu=2|-l h_rt=01:30:00|-P lab|-t 1-3|-notify"),
        (GridEngineManager(memory="1G", memory_resource="mem_free"), "-l mem_free=1024M"),
        (PBSManager(3, **ASKED), "-l select=1:ncpus=4:ngpus=2:mem=8192mb|-l walltime=01:30:00|-A lab|-J 0-2"),
        (PBSManager(3, flavor="torque", **ASKED), "-l nodes=1:ppn=4:gpus=2|-l mem=8192mb|-t 0-2"),
        (LSFManager(3, **ASKED), '-n 4|-R "span[hosts=1]"|-M 8192MB|-gpu num=2|-W 90|-J "workers-NAME[1-3]"'),
        (LSFManager(time="1:30"), "-W 90"),
        (HTCondorManager(3, **ASKED), "request_cpus = 4|request_gpus = 2|request_memory = 8192MB|queue 3"),
    ],
)
def test_the_script_shows_the_request(manager, lines):
    assert {f"{manager.marker} {line}" for line in lines.split("|")} <= set(manager.script().splitlines())


def test_a_pbs_select_in_options_stands_alone():
    assert "ncpus=1" not in PBSManager(options="-l select=1:ncpus=8:model=fast").script()


@pytest.mark.parametrize("manager", ALL)
@pytest.mark.parametrize("option", ["account", "partition", "options"])
def test_line_breaks_are_refused(manager, option):
    with pytest.raises(ValueError, match="line break"):
        manager(**{option: "a\ntouch x"})


@pytest.mark.parametrize("name", ["a b", "a'b", "a$b", "a%b", "a*", "a\nb", "a[1]"])
def test_names_that_a_scheduler_would_misread_are_refused(name):
    with pytest.raises(ValueError, match="cannot name a job"):
        Job(name, "", "")


@pytest.mark.parametrize(
    ("manager", "options", "message"),
    [
        (GridEngineManager, {"options": "-l a=1 -N mine"}, "cannot hold -N"),
        (GridEngineManager, {"options": "h_rt=1"}, "not a flag"),
        (PBSManager, {"options": "-A 'open"}, "cannot read"),
        (PBSManager, {"flavor": "moab"}, "flavor must be"),
        (PBSManager, {"partition": "q@other"}, "PBS_DEFAULT"),
        (LSFManager, {"options": "-K"}, "must return at once"),
        (HTCondorManager, {"partition": "short"}, "no partitions"),
        (HTCondorManager, {"options": "queue 5"}, "not a submit command"),
        (HTCondorManager, {"options": "a = b\\"}, "not a submit command"),
        (HTCondorManager, {"options": "Executable = x"}, "cannot hold Executable"),
        (HTCondorManager, {"options": '+JobBatchName = "x"'}, "cannot hold .JobBatchName"),
        (HTCondorManager, {"options": 'MY.JobBatchName = "x"'}, "cannot hold MY.JobBatchName"),
        (HTCondorManager, {"account": "$$(Name)"}, "cannot take"),
        (MPIManager, {"options": "-np 4"}, "cannot hold -n"),
        (MPIManager, {"options": "-f 'open"}, "cannot read"),
    ],
)
def test_options_that_cannot_work_are_refused(manager, options, message):
    with pytest.raises(ValueError, match=message):
        manager(**options)


@pytest.mark.parametrize(
    ("system", "manager", "flag"), [("pbs", PBSManager, "-A"), ("torque", PBSManager, "-A"), ("lsf", LSFManager, "-P")]
)
def test_values_reach_a_stand_in_as_text(request, tmp_path, system, manager, flag):
    lab = request.getfixturevalue(system)
    with manager(account=AWKWARD, options=shlex.join([flag, f"2 {AWKWARD}"])).connect() as scheduler:
        scheduler.submit(Job("text", "true", f"{tmp_path}/a"))
    assert lab.tasks[0].flags[flag] == [AWKWARD, f"2 {AWKWARD}"]
    assert "$(id)" not in lab.tasks[0].script.partition("export")[0]


def test_values_reach_grid_engine_as_text(gridengine, tmp_path):
    value = AWKWARD.replace('"', "").replace("'", "")  # qsub reads quotes within -ac by itself
    with GridEngineManager(options=["-h", shlex.join(["-ac", f"note={value}"])]).connect() as scheduler:
        [id] = scheduler.submit(Job("text", "true", f"{tmp_path}/a"))
    assert f"note={value}\n" in gridengine.run("qstat", "-j", id)


def test_values_reach_htcondor_as_text(htcondor, tmp_path):
    folder = tmp_path / AWKWARD
    with HTCondorManager(options=["hold = true", '+Note = "a b 100% * #"']).connect() as scheduler:
        [id] = scheduler.submit(Job("text", "true", f"{folder}/a"))
    [job] = json.loads(htcondor.run("condor_q", "-json", id))
    assert (job["Note"], job["Cmd"]) == ("a b 100% * #", f"{folder}/a.text.private")


def test_htcondor_refuses_a_log_folder_with_a_line_break(htcondor, tmp_path):
    with Cluster(log_dir=tmp_path / "a\nb"), pytest.raises(LaunchError, match="cannot take a line break"):
        add_workers(HTCondorManager())
