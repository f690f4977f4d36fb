"""Running the `workers` command as a user does."""

import subprocess
import sys

COMMAND = [sys.executable, "-m", "workers"]


def workers(*words, status=0, prefix=(), **options):
    """Run it to its end. Whatever happens, the user sees no traceback."""
    options.setdefault("input", "")
    argv = [*prefix, *COMMAND, *map(str, words)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=90, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done
