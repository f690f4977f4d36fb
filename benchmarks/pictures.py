"""Makes the two pictures of docs/troubleshooting.md from a real run: `python -m benchmarks.pictures`.

It needs root, for a private Slurm, and chromium.
"""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from PIL import Image, ImageChops, ImageOps
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from managers import SlurmManager
from tests.support.slurm_lab import slurm_lab
from workers import Cluster, add_workers, pmap

DOCS = Path(__file__).parents[1] / "docs"
TERMINAL = """<meta charset="utf-8"><body style="margin: 0"><pre style="display: inline-block; margin: 0; padding: 14px;
font: 15px 'DejaVu Sans Mono', monospace; color: {foreground}; background: {background}">{code}</pre>"""


def compute(steps):
    return sum(n * n % 7 for n in range(steps))


def load(part):
    time.sleep(1 + part % 3 / 2)


def solve(case):
    if case == 14:
        raise ArithmeticError("the matrix is singular")
    grid = b"x" * (200 << 20)
    return compute(random.Random(case).randint(2, 5) * 10**6 * (4 if case == 39 else 1)) + len(grid)


def photograph(page, name, width):
    shot = page.with_suffix(".png")
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--no-proxy-server", f"--window-size={width},1400"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent}", f"--screenshot={shot}"]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True, timeout=200)
    image = Image.open(shot).convert("RGB")
    content = image.crop(ImageChops.invert(image).getbbox())
    ImageOps.expand(content, 12, "white").quantize(128, Image.Quantize.FASTOCTREE).save(DOCS / name, optimize=True)


def top_as_html():
    colours = os.environ | {"COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "xterm-256color"}
    argv = [sys.executable, "-m", "workers", "top", str(os.getpid()), "--once"]
    console = Console(record=True, width=80)
    console.print(Text.from_ansi(subprocess.check_output(argv, env=colours, text=True).rstrip()))
    return console.export_html(theme=MONOKAI, code_format=TERMINAL, inline_styles=True)


def main(folder):
    with slurm_lab() as lab, Cluster() as cluster:
        os.environ.update(lab.env)
        add_workers(SlurmManager(2, cpus=4, memory="1900M", time="2h"))
        add_workers(SlurmManager(3, cpus=8, time="2h"), min_workers=0)
        pmap(load, range(4))
        looking = threading.Thread(target=lambda: (folder / "top.html").write_text(top_as_html()))
        pmap(solve, range(40), on_error=lambda error: looking.start())
        looking.join()
    print(cluster.report(folder / "report.html"))
    photograph(folder / "top.html", "top.png", 900)
    photograph(folder / "report.html", "report.png", 900)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
