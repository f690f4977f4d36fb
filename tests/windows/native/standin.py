"""Stands in for HPC Pack's job.exe and task.exe, and for the node that runs a job's tasks.

It takes only the documented flags. Its state is a folder for each job beside the programs, with a file for each fact.
A file named `password`, `refuse` or `full` beside them makes it ask for a password, refuse jobs, or start none.
"""

import json
import os
import sys
import time

HOME = os.path.dirname(os.path.abspath(sys.argv[0]))
NAMESPACE = "{http://schemas.microsoft.com/HPCS2008R2/scheduler/}"
SUSPENDED = 0x4
FLAGS = {
    "new": {"jobfile", "priority", "jobtemplate", "parentjobids"},
    "submit": {"id"},
    "list": {"jobname", "state", "format"},
    "view": set(),
    "listtasks": {"format"},
    "cancel": {"force"},
}


def fact(*path, default=None):
    try:
        with open(os.path.join(HOME, *path)) as file:
            return json.loads(file.readlines()[-1])
    except (FileNotFoundError, IndexError):
        return default


def record(value, *path):
    with open(os.path.join(HOME, *path), "a") as file:
        file.write(json.dumps(value) + "\n")


def show(fields):
    print(*(f"{label:33}: {value}" for label, value in fields.items()), sep="\n", end="\n\n")


def state_of(job):
    return fact(job, "state") or sys.exit("The specified Job ID is not valid. Check your Job ID and try again.")


def new(jobfile, parentjobids="", **_):
    from xml.etree import ElementTree

    root = ElementTree.parse(jobfile).getroot()
    assert (root.tag, [part.tag for part in root]) == (
        f"{NAMESPACE}Job",
        [f"{NAMESPACE}Dependencies", f"{NAMESPACE}Tasks"],
    )
    job = str(len(jobs()) + 1)
    os.mkdir(os.path.join(HOME, job))
    record({**root.attrib, "tasks": [task.attrib for task in root[1]]}, job, "spec")
    record(parentjobids.split(",") if parentjobids else [], job, "parents")
    record("Configuring", job, "state")
    print(f"Created job, ID: {job}")


def submit(id):
    import subprocess

    if os.path.exists(os.path.join(HOME, "password")):
        print("Enter the password for 'LAB\\me' to connect to 'head':", end="", flush=True)
        time.sleep(300)
    if os.path.exists(os.path.join(HOME, "refuse")):
        sys.exit("Job template validation failed: the value of property MinCores is out of range.")
    record("Queued", id, "state")
    if not os.path.exists(os.path.join(HOME, "full")):
        nothing = subprocess.DEVNULL
        argv = [sys.executable, os.path.join(HOME, "standin.py"), id]
        subprocess.Popen(argv, stdin=nothing, stdout=nothing, stderr=nothing, cwd=HOME)
    print(f"Job has been submitted. ID: {id}.")


def jobs():
    return [name for name in os.listdir(HOME) if name.isdigit()]


def list_(jobname=None, state="Queued,Running", format=None):
    for job in jobs():
        if fact(job, "state") in state.split(",") and jobname in (None, fact(job, "spec")["Name"]):
            view(job)


def view(job):
    state = state_of(job)
    waiting = {"Pending Reason": "Not enough available cores"} if state == "Queued" else {}
    show({"Id": job, "State": state, "Name": fact(job, "spec")["Name"], "Owner": "LAB\\me", **waiting})


def listtasks(job, format=None):
    state_of(job)
    for number, task in enumerate(fact(job, "spec")["tasks"], 1):
        facts = fact(job, f"task{number}", default={"State": "Queued"})
        show({"Task Id": f"{job}.{number}", **facts, "Command Line": task["CommandLine"]})


def cancel(target, force=None):
    job, _, task = target.partition(".")
    if (state := state_of(job)) not in ("Configuring", "Queued", "Running"):
        sys.exit(f"The job cannot be canceled in the {state} state.")
    record(True, job, f"cancel{task}")
    if state != "Running" and not task:
        record("Canceled", job, "state")


def command():
    program, (verb, *words) = os.path.basename(sys.argv[0]).lower(), sys.argv[1:]
    record([program, verb, *words], f"command-{time.time_ns()}-{os.getpid()}")
    flags = dict(word[1:].partition(":")[::2] for word in words if word.startswith("/"))
    targets = [word for word in words if not word.startswith("/")]
    if flags.pop("scheduler", "head") != "head":
        sys.exit("No such host is known")
    if unknown := flags.keys() - FLAGS[verb]:
        sys.exit(f"Invalid parameter: /{unknown.pop()}")
    assert all(("." in target) == program.startswith("task") for target in targets)
    globals()["list_" if verb == "list" else verb](*targets, **flags)


def node(job):
    import ctypes
    import subprocess

    from workers.worker.windows.kernel import JobObject, handle_of

    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"CCP_JOBID": job}
    while any(state_of(parent) != "Finished" for parent in fact(job, "parents")):
        if fact(job, "cancel"):
            return
        time.sleep(0.1)
    running = {}
    for number, task in enumerate(fact(job, "spec")["tasks"], 1):
        with open(task["StdOutFilePath"], "w") as log:
            line = f'cmd.exe /S /c "{task["CommandLine"]}"'
            nothing = subprocess.DEVNULL
            child = subprocess.Popen(line, env=env, stdin=nothing, stdout=log, stderr=nothing, creationflags=SUSPENDED)
        running[number] = child, JobObject(), time.time() + float(task.get("RuntimeSeconds", "inf"))
        running[number][1].add(child.pid)  # before it can start anything
        ctypes.windll.ntdll.NtResumeProcess(ctypes.c_void_p(handle_of(child)))
        record({"State": "Running", "Allocated Nodes": "NODE1"}, job, f"task{number}")
    record("Running", job, "state")
    while running:
        time.sleep(0.05)
        for number, (child, family, deadline) in list(running.items()):
            if fact(job, "cancel") or fact(job, f"cancel{number}"):
                ending = {"State": "Failed", "Error Message": "Canceled by the user."}
            elif time.time() > deadline:
                ending = {"State": "Failed", "Error Message": "Task exceeded its run time."}
            elif (code := child.poll()) is not None:
                ending = {"State": "Failed" if code else "Finished", "Exit Code": code}
            else:
                continue
            family.kill()
            del running[number]
            record({**ending, "Allocated Nodes": "NODE1"}, job, f"task{number}")
    record("Canceled" if fact(job, "cancel") else "Finished", job, "state")


if __name__ == "__main__":
    node(sys.argv[1]) if sys.argv[0].endswith(".py") else command()
