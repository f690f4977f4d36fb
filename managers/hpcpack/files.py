"""The text of the files in a job's folder."""

import json
import math
import ntpath
import os
import re
import sys
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from managers.batch import BatchManager
from managers.launch import ManagerError, Request
from managers.script import NO_FOLDER, NO_INTERPRETER, NUMBERED_LINES, SETUP_FAILED
from managers.units import mebibytes, warning_time

_NAMESPACE = "http://schemas.microsoft.com/HPCS2008R2/scheduler/"
_NO_SUCH_COMMAND = 9009
SHARE_FIX = "Pass shared_dir= a folder that you and the nodes can write, as a UNC path such as \\\\server\\share\\me."


def check_folder(folder: str) -> None:
    if found := re.search(r"[%^]", folder):
        raise ManagerError(f"cmd.exe would misread the {found[0]} in {os.path.dirname(folder)}. {SHARE_FIX}")


def write_all(manager: BatchManager, folder: str, job: str, launch: str) -> None:
    """Make the private folder, with the texts of job.xml and launch.json and the programs that read the latter."""
    starter = Path(__file__).with_name("starter.py").read_text()
    texts = {"job.xml": job, "worker.cmd": worker_cmd(manager), "starter.py": starter, "launch.json": launch}
    if sys.platform == "win32":
        from managers.hpcpack.private import make_private_folder

        try:
            make_private_folder(folder)
            for name, text in texts.items():
                Path(folder, name).write_text(text, "utf-8")
        except OSError as error:
            raise ManagerError(f"Could not write the job's files in {folder}: {error}\n{SHARE_FIX}") from error


def log_path(folder: str, task: int) -> str:
    return ntpath.join(folder, f"task-{task}.log")


def job_xml(manager: BatchManager, name: str, count: int, folder: str, max_running: int | None = None) -> str:
    """The job file, with a plain task for each worker.

    In a parametric task, HPC Pack would rewrite every `*` of the command line.
    """
    job = _element(
        "Job",
        xmlns=_NAMESPACE,
        Version="3.000",
        Name=name,
        UnitType="Core",
        AutoCalculateMin="true",
        AutoCalculateMax="false" if max_running else "true",
        MaxCores=max_running and max_running * (manager.cpus or 1),
        IsExclusive="false",
        FailOnTaskFailure="false",
        NodeGroups=manager.partition,
        Project=manager.account,
        EstimatedProcessMemory=manager.memory and mebibytes(manager.memory),
    )
    SubElement(job, "Dependencies")
    SubElement(job, "Tasks").extend(
        _element(
            "Task",
            Version="3.000",
            Name=f"worker-{task}",
            # It starts with a word because cmd.exe drops the outer quotes of a line that starts with one.
            CommandLine=f'call "{ntpath.join(folder, "worker.cmd")}" {task} 2>&1',
            StdOutFilePath=log_path(folder, task),
            UnitType="Core",
            MinCores=manager.cpus or 1,
            MaxCores=manager.cpus or 1,
            RuntimeSeconds=manager.time and math.ceil(manager.time),
        )
        for task in range(1, count + 1)
    )
    indent(job)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(job, "unicode")}\n'


def worker_cmd(manager: BatchManager) -> str:
    """The batch file that runs `setup`, then the starter, with the exit codes of `managers.script.worker_script`."""
    lines = []
    for number, line in enumerate((line for entry in manager.setup for line in entry.splitlines()), start=1):
        code = SETUP_FAILED + (number if number <= NUMBERED_LINES else 0)
        lines += [line.lstrip("\ufeff"), f"if %errorlevel% neq 0 exit {code}"]
    python = (manager.python or _as_nodes_see(sys.executable)).replace("%", "%%")
    lines.append(f'set "_w_python={python}"')
    if manager.python is None:
        lines.append('if not exist "%_w_python%" set "_w_python=python"')
    elif ntpath.dirname(python):
        lines.append(f'if not exist "%_w_python%" if not exist "%_w_python%.exe" exit {NO_INTERPRETER}')
    lines += [
        '"%_w_python%" -I "%~dp0starter.py" %1',
        f"if %errorlevel% equ {_NO_SUCH_COMMAND} exit {NO_INTERPRETER}",
        "exit %errorlevel%",
    ]
    as_utf8 = [] if "".join(lines).isascii() else ["chcp 65001 >nul"]
    return "\n".join(["@echo off", *as_utf8, *lines, ""])


def launch_json(
    manager: BatchManager, request: Request, address: str, id_suffix: str, log_stem: str | None = None
) -> str:
    """What starter.py reads. It holds the secret. With `log_stem`, each task adds to a log as `Job` describes."""
    warning = {"WORKERS_WARN_BEFORE": str(warning_time(manager.time, manager.warn_before))} if manager.time else {}
    return json.dumps(
        {
            "args": [*request.args, address],
            "secret": request.secret,
            "cwd": manager.cwd if manager.cwd and ntpath.isabs(manager.cwd) else os.path.realpath(manager.cwd or "."),
            "code_without_cwd": manager.cwd and NO_FOLDER,
            "env": warning | manager.worker_environment(),
            "time": manager.time,
            "id_suffix": id_suffix,
            "log_stem": log_stem,
        }
    )


def _as_nodes_see(program: str) -> str:
    """The program's path as the nodes see it.

    A mapped drive exists only in the user's own logon, so `realpath` finds the share behind it.
    """
    return os.path.join(os.path.realpath(os.path.dirname(program)), os.path.basename(program))


def _element(tag: str, **attributes: object) -> Element:
    return Element(tag, {name: str(value) for name, value in attributes.items() if value is not None})
