"""The program that each task runs, from a copy in the job's folder. Usage: starter.py TASK_NUMBER

It takes the worker's folder, variables, arguments and secret from launch.json, so none of them passes through cmd.exe
or HPC Pack, which would expand `%` and show them to other users. Standard library only, and any Python 3.6 or later.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time


def main(task: str) -> int:
    with open(os.path.join(os.path.dirname(__file__), "launch.json")) as file:
        launch = json.load(file)
    try:
        os.chdir(launch["cwd"])
    except OSError as error:
        if launch["code_without_cwd"]:
            print(f"workers: the working folder cannot be entered on {socket.gethostname()}: {error}")
            return int(launch["code_without_cwd"])
    os.environ["WORKERS_JOB"] = f"{os.environ['CCP_JOBID']}.{task}{launch['id_suffix']}"
    if launch["time"]:
        os.environ["WORKERS_DEADLINE"] = str(time.time() + launch["time"])
    os.environ.update(launch["env"])
    if sys.platform == "win32":  # HPC Pack's warning reaches the worker too, and is for that to answer
        signal.signal(signal.SIGBREAK, lambda *_: None)
    argv, secret = [sys.executable, *launch["args"]], launch["secret"].encode()
    if not launch["log_stem"]:
        return subprocess.run(argv, input=secret).returncode
    index = os.environ["WORKERS_ARRAY_INDEX"] = str(int(task) - 1)
    with open(f"{launch['log_stem']}.{index}.log", "ab") as log:
        return subprocess.run(argv, input=secret, stdout=log, stderr=log).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
