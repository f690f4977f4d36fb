"""What a run used, and what to ask for next time."""

import html.parser
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from managers import FluxManager, LocalManager, SlurmManager
from tests.support import require, wait_until
from tests.watching.support import spin
from workers import (
    ANY,
    CallTimeout,
    Cluster,
    add_workers,
    pmap,
    remote_call,
    remote_call_fetch,
    report,
    share,
    worker_logs,
)
from workers.coordinator.metering import accounts
from workers.coordinator.metering.accounts import asked_of
from workers.driver.report import next_time
from workers.protocol.views import ManagerUsage

MARKUP = "</title></svg><script>document.title='hit'</script><img src=x>{{ 7 * 7 }}"


def row(text, name):
    return next(line.split()[len(name.split()) :] for line in text.splitlines() if line.startswith(f"  {name} "))


def seconds(text, name):
    amount, unit, _ = row(text, name)
    return float(amount) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit]


def hold(megabytes, seconds=0.05):
    data = b"x" * (megabytes << 20)
    spin(seconds)
    return len(data)


@pytest.mark.slow
def test_the_time_is_accounted_for_also_after_the_end(either_coordinator):
    with Cluster() as cluster:
        assert "No worker has joined" in report()
        add_workers(2)
        pmap(time.sleep, [0.2, 1.5], batch_size=1)
        remote_call_fetch(spin, 2, 0.5)
        with pytest.raises(CallTimeout):
            remote_call_fetch(time.sleep, 3, 60, timeout=0.5)
    text = cluster.report()
    assert 0.45 < seconds(text, "work") < 1.2
    assert seconds(text, "unused in calls") > 1 and seconds(text, "the tail") > 0.5
    assert seconds(text, "lost work") >= 0.5 and seconds(text, "idle") > 0.9 and seconds(text, "start-up") > 0


@pytest.mark.slow
def test_each_function_has_its_own_count_and_peak_memory(cluster):
    def uneven(index):
        time.sleep(0.1 * (index % 500 == 499))
        return 1 / (index % 1000)

    add_workers(1)
    remote_call_fetch(hold, 2, 200)
    remote_call_fetch(spin, 2, 0.05)
    pmap(uneven, range(3000), on_error=repr)
    text = report()
    assert int(row(text, "hold")[-1][:-1]) > 200 > int(row(text, "spin")[-1][:-1])
    assert re.search(r"uneven +3,000 +3 ", text)


@pytest.mark.linux
@pytest.mark.slow
def test_a_program_that_a_call_runs_counts_towards_its_memory(cluster):
    def launch(megabytes):
        subprocess.run([sys.executable, "-S", "-c", f"b'x' * ({megabytes} << 20)"], check=True)

    add_workers(1)
    remote_call_fetch(launch, 2, 300)
    remote_call_fetch(spin, 2, 0.05)
    assert int(re.search(r"Peak memory of a worker (\d+)M", text := report())[1]) > 300
    assert int(row(text, "spin")[-1][:-1]) < 300


@pytest.mark.slow
def test_the_usual_mistakes_are_named_and_secrets_are_not(cluster):
    def look_up(index, table):
        return index

    add_workers(LocalManager(2, cpus=8, env={"TOKEN": "hush"}))
    table = list(range(10**6))
    pmap(spin, [0.3] * 2)
    pmap(look_up, range(8), [share(table)] * 8)
    for index in range(8):
        remote_call_fetch(look_up, ANY, index, os.urandom(4 << 20))
    assert "again and again" not in report() and "too small" not in report()
    for index in range(8):
        remote_call_fetch(look_up, ANY, 100 * index, table)
    for future in [remote_call(abs, ANY, index) for index in range(2000)]:
        future.result()
    text = report()
    assert "Next time: 2 workers, with cpus=1\n" in text and "hush" not in text and "asked for 8 CPUs" in text
    assert "2,000 calls of abs are too small" in text
    assert "look_up was sent what looks like the same large argument" in text


def test_the_options_for_next_time_are_ones_that_the_manager_takes():
    given = {"memory": "1G", "max_memory": "2G", "cwd": Path("/work")}
    line = next_time(ManagerUsage(asked_of(SlurmManager(2, **given)))._replace(most_workers=2, peak_memory=2 << 30))
    assert SlurmManager(2, **given | eval(f"dict({line.removeprefix('2 workers, with ')})")).memory == 2500 << 20


def test_no_memory_is_suggested_where_it_cannot_be_asked_for(monkeypatch):
    monkeypatch.delenv("FLUX_URI", raising=False)
    usage = ManagerUsage(asked_of(FluxManager(2)))._replace(most_workers=2, peak_memory=400 << 20, lifetime=60)
    assert next_time(usage) == '2 workers, with time="3m"'


def test_inside_a_job_the_advice_is_for_that_job(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    usage = ManagerUsage(asked_of(SlurmManager()))._replace(most_workers=4, peak_memory=400 << 20, lifetime=60)
    assert next_time(usage) == "a job of 3m with 4 workers, each with 1 CPU and 500M"


def test_after_a_kill_for_memory_it_suggests_more_than_it_had(slurm_cgroup, cluster):
    add_workers(SlurmManager(1, memory="200M"))
    assert remote_call(hold, ANY, 600).exception()
    assert int(re.search(r'Next time: .*memory="(\d+)M"', report())[1]) >= 400


@pytest.mark.linux
@pytest.mark.slow
def test_processes_that_run_side_by_side_count_together(cluster):
    def with_a_pool():
        code = "import time; data = b'x' * (100 << 20); time.sleep(1.5)"
        for child in [subprocess.Popen([sys.executable, "-S", "-c", code]) for _ in range(3)]:
            child.wait()

    remote_call_fetch(with_a_pool, add_workers(1))
    assert int(re.search(r"Peak memory of a worker (\d+)M", report())[1]) > 300


@pytest.mark.slow
def test_it_names_the_items_that_were_slow_or_failed_in_the_end(either_coordinator, tmp_path):
    def solve(size):
        if size == 103 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise OSError("once")
        if size % 100 == 10:
            raise ValueError("\u0646\u0645\u06cc\u200c\u0634\u0648\u062f")
        time.sleep({120: 60, 750: 0.4}.get(size, 0))
        return os._exit(1) if size == 130 else size

    solve.__qualname__ = "solve"
    with Cluster() as cluster:
        add_workers(1)
        cluster.everywhere(time.sleep, 0.01)
        pmap(solve, range(100, 900), retries=1, timeout=0.7, on_error=repr)
        running = remote_call(hold, ANY, 1, 60)
        wait_until(lambda: "  hold " in report(), what=running)
        text = report(tmp_path / "run.html")
        running.cancel()
    assert row(text, "solve")[1] == "10" and "  sleep " not in text and seconds(text, "lost work") >= 1.4
    assert re.search(r"Slowest\n  \d+ ms  item 650, solve\(750\)", text)
    assert re.search(r"8 x ValueError, first item 10, solve\(110\): ValueError: \w+\u200c\w+", text)
    assert "1 x CallTimeout, first item 20" in text and "1 x WorkerLost, first item 30" in text
    page = Page((tmp_path / "run.html").read_text()).text
    assert "and 3 more" in page and "(lost): item 30" in page and "OSError" not in page


@pytest.mark.slow
def test_the_items_of_a_named_map_have_their_inputs(desk):
    source = """
        def solve(size):
            time.sleep(0.3 * (size == 7))
            return 1 / (size - 9)

        remote_map(solve, range(5, 12), name="sizes", label_output=True).wait()
        print(report())
    """
    text = desk.work(source).stdout
    assert "item 2, solve(7)" in text and "ZeroDivisionError, first item 4, solve(9)" in text


def test_output_can_name_its_item(either_coordinator, capfd):
    def talk(word):
        print(word, end=" and ", flush=True)
        os.system(f"echo more {word}; printf 'last {word}'")

    with Cluster():
        (worker,) = add_workers(1)
        pmap(talk, "ab", label_output=True)
        lines = ["[item 0] a and more a", "[item 0] last a", "[item 1] b and more b", "[item 1] last b"]
        assert worker_logs(worker).splitlines() == lines
    assert capfd.readouterr().out.splitlines() == [f"[worker {worker}] {line}" for line in lines]


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_timeline_stays_small_however_many_calls_there_are(pair, tmp_path, monkeypatch):
    monkeypatch.setattr(accounts, "_MOST_BARS", 100)
    for index in range(1000):  # a change of function starts a new bar
        remote_call_fetch([abs, float][index % 2], 2, index)
    assert row(report(tmp_path / "run.html"), "abs")[0] == "500"
    assert Page((tmp_path / "run.html").read_text()).tags.count("rect") < 120


@pytest.mark.slow
def test_a_browser_shows_markup_in_names_and_errors_as_text(pair, tmp_path):
    require(shutil.which("chromium"), "needs `apt install chromium`")

    def fail():
        raise ValueError(f"{MARKUP}\udc80")

    fail.__qualname__ = MARKUP
    assert remote_call(fail, 2).exception()
    pmap(abs, range(100_000))
    report(tmp_path / "run.html")
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    argv = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom", (tmp_path / "run.html").as_uri()]
    shown = subprocess.run(argv, capture_output=True, text=True, timeout=100, env=os.environ | {"HOME": str(tmp_path)})
    page = Page(shown.stdout)
    assert "rect" in page.tags and not {"script", "img"} & set(page.tags)
    assert f"{MARKUP} ValueError: {MARKUP}" in page.text and "100,000" in page.text


@pytest.mark.long
@pytest.mark.timeout(400)
def test_cpu_and_memory_agree_with_slurms_accounting(use_slurm):
    gathering = ("--set", "JobAcctGatherType=jobacct_gather/linux", "--set", "JobAcctGatherFrequency=task=1")
    lab = use_slurm("--dbd", *gathering)
    with Cluster() as cluster:
        add_workers(SlurmManager(2, cpus=2, memory="1500M", time="30m"))
        job = cluster.worker_info(2).job
        pmap(hold, [400] * 2, [5] * 2, batch_size=1)
    text = cluster.report()

    def accounted():
        lines = lab.run("sacct", "-nP", "--noconvert", "-j", job, "-o", "State,TotalCPU,MaxRSS,CPUTimeRAW").splitlines()
        has_ended = len(lines) > 1 and not re.search("RUNNING|PENDING", str(lines))
        # A step's usage may be stored after the job's end.
        return has_ended and "|00:00:00|" not in lines[0] and [line.split("|") for line in lines]

    whole, *steps = wait_until(accounted, 60)
    minutes, rest = whole[1].split(":")
    used, allocated = map(float, re.search(r"CPU time used ([\d.]+) s of ([\d.]+) s", text).groups())
    assert used == pytest.approx(60 * int(minutes) + float(rest), rel=0.1)
    assert allocated == pytest.approx(int(whole[3]), rel=0.1, abs=8)  # Slurm counts whole seconds, on four CPUs
    peak = int(re.search(r"Peak memory of a worker (\d+)M", text)[1]) << 20
    assert peak == pytest.approx(max(int(step[2] or 0) for step in steps), rel=0.1)
    assert re.search(r'Next time: 2 workers, with time="\d+m", memory="600M", cpus=1', text)
