"""The command that starts a worker, and what it is given on its standard input."""

import base64
import os
import zlib

import workers

ARGS = ("-u", "-c", "import sys;exec(sys.stdin.buffer.readline());start_worker(sys.argv[1],cookie)")
"""For the interpreter. The address follows."""
_LINE = 1000
_FIRST_LINE = (
    # The working folder leaves the path before anything is imported, so that no file of the user's can stand in.
    'sys.path[:]=[p for p in sys.path if p];import binascii,zlib;exec(zlib.decompress(binascii.a2b_base64(b"".join('
    "sys.stdin.buffer.readline() for _ in range({lines})))))\n"
)
_PROGRAM = """
import os
os.environ["WORKERS_PATIENCE"] = {patience!r}
if {root!r} not in sys.path:
    sys.path.insert(0, {root!r})
import workers

def start_worker(address, cookie):
    try:
        workers.start_worker(address, cookie)
    except workers.LaunchError as error:
        sys.exit("hpc-workers: %s" % error)
    os._exit(0)

cookie = {cookie!r}
"""


def secret(cookie: str, patience: float) -> str:
    root = os.path.dirname(os.path.dirname(os.path.abspath(workers.__file__)))
    program = _PROGRAM.format(cookie=cookie, patience=str(patience), root=root)
    text = base64.b64encode(zlib.compress(program.encode())).decode()
    lines = [text[at : at + _LINE] + "\n" for at in range(0, len(text), _LINE)]
    return _FIRST_LINE.format(lines=len(lines)) + "".join(lines)
