"""A program that cancels the user's unfinished jobs of one name, which job.exe cannot do in one command.

Usage: sweep.py NAME [/scheduler:HEAD]. It also runs after the driver's death. Standard library only.
"""

import re
import subprocess
import sys


def main(name: str, *flags: str) -> int:
    states = "/state:Configuring,Queued,Running"
    listing = subprocess.run(
        ["job.exe", "list", f"/jobname:{name}", states, "/format:list", *flags],
        stdout=subprocess.PIPE,
        errors="replace",
    )
    for job in re.findall(r"^(?:Job )?Id\s*:\s*(\d+)", listing.stdout, re.MULTILINE | re.IGNORECASE):
        subprocess.run(["job.exe", "cancel", job, "/force", *flags])
    print(listing.stdout)
    return listing.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
