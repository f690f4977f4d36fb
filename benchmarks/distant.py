"""The first result from a worker whose every byte is delayed: `python -m benchmarks.distant MODULES`."""

import asyncio
import dataclasses
import importlib
import pathlib
import sys
import threading
import time

from benchmarks.measure import report
from managers import LocalManager
from workers import Cluster, add_workers, remote_call_fetch
from workers.net.addresses import parse_address

ROUND_TRIP = 0.05


async def _pass_on_late(reader, writer):
    loop = asyncio.get_running_loop()
    while data := await reader.read(1 << 20):
        loop.call_later(ROUND_TRIP / 2, writer.write, data)
    loop.call_later(ROUND_TRIP / 2, writer.close)


class Distant(LocalManager):
    loopback = False

    def launch(self, request):
        async def connect(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(*parse_address(request.listen())[0])
            await asyncio.gather(_pass_on_late(reader, far_writer), _pass_on_late(far_reader, writer))

        loop = asyncio.new_event_loop()
        port = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1")).sockets[0].getsockname()[1]
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return super().launch(dataclasses.replace(request, listen=lambda: f"127.0.0.1:{port}"))


def first_result(function, expected):
    with Cluster(listen="127.0.0.1"):
        group, began = add_workers(Distant(1)), time.monotonic()
        if remote_call_fetch(function, group) != expected:
            raise SystemExit("a result was wrong")
        return time.monotonic() - began


def main(count):
    without = first_result(lambda: len(sys.argv) * 0, 0)
    (package := pathlib.Path("project")).mkdir()
    for number in range(count - 1):
        (package / f"part{number}.py").write_text("".join(f"def f{n}():\n    return 1\n" for n in range(20)))
    imports = "".join(f"from . import part{number}\n" for number in range(count - 1))
    calls = " + ".join(f"part{number}.f0()" for number in range(count - 1))
    (package / "__init__.py").write_text(f"{imports}def total():\n    return {calls}\n")
    sys.path.insert(0, str(pathlib.Path.cwd()))
    report("imports", (first_result(importlib.import_module("project").total, count - 1) - without) / ROUND_TRIP)


if __name__ == "__main__":
    main(int(sys.argv[1]))
