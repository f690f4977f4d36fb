"""What queue files may say, where they are found, and how mistakes are reported."""

import os
import re
from pathlib import Path

import pytest

from managers import LocalManager, SlurmManager, SSHManager, from_queue
from tests.managers.queues.support import slurm_file
from tests.support import require
from workers import add_workers, pmap

FULL = """\
# Café cluster
queue_type: SLURM
queue_primary: cpu
account: 0123
setup: module load python
queues:
  cpu: &cpu
    partition: no
    time: 1:30:00
    cpus: 2
    replace: yes
    env: {VERSION: 3.10}
  gpu:
    <<: *cpu
    n: 3
    mode: array
    gpus: 1
    setup: module load cuda
    memory: 4G
    options:
      - --constraint=a100
"""


def test_a_queue_holds_any_option_and_values_stay_as_written(queue_file):
    queue_file(FULL)
    gpu = from_queue("gpu")
    assert isinstance(gpu, SlurmManager)
    assert (gpu.n, gpu.mode, gpu.cpus, gpu.gpus, gpu.memory, gpu.replace) == (3, "array", 2, 1, 4 << 30, True)
    assert (gpu.account, gpu.partition, gpu.time, gpu.env) == ("0123", "no", 5400, {"VERSION": "3.10"})
    assert from_queue().gpus is None


def test_overrides_replace_add_or_remove(queue_file):
    queue_file(FULL)
    gpu = from_queue("gpu", 8, time="5m", account=None, env={"A": 1}, setup="true", options="--exclusive")
    assert (gpu.n, gpu.time, gpu.account, gpu.env) == (8, 300, None, {"VERSION": "3.10", "A": "1"})
    assert gpu.setup == ("module load python", "module load cuda", "true")
    assert gpu.options == ("--constraint=a100", "--exclusive")
    with pytest.raises(TypeError, match=r"no option 'run_time_max'. Did you mean 'time', as in time='30m'"):
        from_queue("gpu", run_time_max=60)
    with pytest.raises(ValueError, match=r"^time needs a unit"):
        from_queue("gpu", time="60")
    with pytest.raises(TypeError, match="name comes first"):
        from_queue(8)


def test_the_same_name_can_mean_a_laptop_or_some_hosts(queue_file, cluster):
    queue_file("queue_type: local\nqueues: {gpu: {cores_max: 2}}")
    assert isinstance(from_queue("gpu", 1), LocalManager)
    add_workers(from_queue("gpu", 1, memory="4G", time="1h"))
    assert pmap(abs, [-1]) == [1]
    queue_file("queue_type: SSH\nqueues: {gpu: {hosts: [2*one, two]}}")
    assert isinstance(hosts := from_queue("gpu"), SSHManager) and hosts.n == 3


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: text.encode("cp1252"),
        lambda text: f"\n---\n{text}".replace("\n", " \t\n\n").encode(),
        lambda text: (
            text.replace("SLURM", "slurm").replace("queue_type", "Queue-Type").replace("gpu:", "GPU:").encode()
        ),
    ],
)
def test_files_as_people_save_them(queue_file, save):
    path = queue_file(FULL)
    clean = from_queue("gpu").script()
    path.write_bytes(save(FULL))
    assert from_queue("gpu").script() == clean


BOMB = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
REMOTE = "queue_type: REMOTE\nqueues: {q: }\nssh_remote_config_dir: queues\nssh_host: 127.0.0.1\n"
MISTAKES = {
    slurm_file("partiton: a"): "line 4: partiton: unknown key. Did you mean 'partition'?",
    slurm_file("tiem: 1h"): "line 4: tiem: unknown key. Did you mean 'time'?",
    slurm_file("cpus: 2\ntime: 30"): "line 5: time needs a unit",
    slurm_file("mem: 64G"): "line 4: mem: it would have no effect. Did you mean 'memory'",
    slurm_file("walltime: 12:00:00"): "line 4: walltime: it would have no effect. Did you mean 'time'",
    slurm_file("gres: gpu:1"): "line 4: gres: it would have no effect. Did you mean 'gpus'",
    slurm_file("cpus-per-task: 8"): "line 4: cpus-per-task: it would have no effect. Did you mean 'cpus'",
    slurm_file("mode: batch"): "line 4: mode must be one of",
    slurm_file("cores_max: many"): "line 4: cores_max: expected a whole number, not 'many'",
    slurm_file("cores_min: 8\ncores_max: 4"): "line 4: cores_min: 8 is more than cores_max, 4",
    slurm_file("replace: maybe"): "line 4: replace: expected true or false",
    slurm_file("partition: [a, b]"): "line 4: partition: expected a single value",
    slurm_file("partition: \u201cmain\u201d"): "line 4: partition: these are curly quotes",
    slurm_file("account: \u201elab\u201c"): "line 4: account: these are curly quotes",
    slurm_file("env: {A: \u20181\u2019}"): "line 4: A: these are curly quotes",
    slurm_file("options:\n- --comment=\u201ca b\u201d"): "line 5: options: these are curly quotes",
    slurm_file("setup: |\n  export A=\u201cb\u201d"): "line 4: setup: these are curly quotes",
    slurm_file("setup: \u201cecho a: b\u201d"): "are not allowed here. Use straight quotes",
    slurm_file("env: A=1"): "line 4: env: expected `key: value` pairs",
    slurm_file("time: 1h\ntime: 2h"): "line 5: time: already given on line 4",
    slurm_file("time: 1h\nTime: 2h"): "line 5: Time: already given on line 4",
    slurm_file("{cores_max:8}"): "line 4: cores_max: put a space after the colon",
    slurm_file("script: job.sj"): "line 4: script: there is no file",
    slurm_file("cpus: 1", "queue_primary: qq"): "line 5: queue_primary: there is no queue 'qq'. Did you mean 'q'?",
    slurm_file("setup: !!python/object/apply:os.getpid []"): "line 4: setup: the tag !!python/object/apply",
    slurm_file("&loop {<<: *loop}"): "line 3: q: `<<` brings in more than 100 mappings",
    slurm_file("time: \x07"): "line 4: remove the control character",
    slurm_file("time: \0"): "line 4: this is not UTF-8 text",
    "a0: &a0 {cpus: 1}\n" + BOMB + slurm_file("<<: *a40"): "`<<` brings in more than 100 mappings",
    "queue_type: SLURM\nqueues:\n\tq: {}": "line 3: not valid YAML",
    "queue_type: SLRUM\nqueues: {q: }": "line 1: queue_type: unknown type 'SLRUM'. Did you mean 'SLURM'?",
    "queue_type: MOAB\nqueues: {q: }": "line 1: queue_type: there is no manager for MOAB",
    "queue_typ: SLURM\nqueues: {q: }": "line 1: queue_typ: unknown key. Did you mean 'queue_type'?",
    "queue_type: SLURM\nqueues:\nq: {}": "line 2: queues: nothing is given",
    "queue_type: LOCAL\nqueues: {q: {script: a}}": "line 2: script: LocalManager submits no script",
    "queue_type: GENT\ncluster: [doduo]\nqueues: {q: {cluster: dodu}}": "line 3: cluster: there is no cluster 'dodu'",
    "queue_type: GENT\nqueues: {q: {cluster: a;b}}": "line 2: cluster: a GENT queue needs",
    "queue_type: REMOTE\nqueues: {q: }": "line 1: queue_type: REMOTE needs the key 'ssh_host'",
    REMOTE + "ssh_port: 99999": "line 5: ssh_port: the port must be a number from 1 to 65535",
    REMOTE + "ssh_username: -me": "line 5: ssh_username: '-me' is not a user name",
    "queues: {q: }": "the key 'queue_type' is missing",
    "# nothing": "is empty",
    "- " * 2000: "nested too deeply",
    "#" * 300_000: "larger than 256 KiB",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_names_its_place(queue_file, text):
    path = queue_file(text)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{re.escape(MISTAKES[text])}"):
        from_queue("q")


def test_the_first_merged_mapping_wins_with_all_that_it_merges(queue_file):
    anchors = "_base: &base {account: base}\n_a: &a {<<: *base}\n_b: &b {account: b, cpus: 2}\n"
    queue_file(anchors + slurm_file("<<: [*a, *b]"))
    assert (from_queue("q").account, from_queue("q").cpus) == ("base", 2)


def test_login_keys_are_not_ignored_in_silence(queue_file):
    queue_file(slurm_file("ssh_host: login"))
    with pytest.warns(UserWarning, match="line 4: ssh_host is ignored, since only a REMOTE queue uses it"):
        assert from_queue("q").via is None


def test_curly_quotes_that_are_meant_stay(queue_file):
    queue_file(slurm_file("env: {A: '\u201ca\u201d', B: it\u2019s}"))
    assert from_queue("q").env == {"A": "\u201ca\u201d", "B": "it\u2019s"}


def test_a_port_that_is_no_number_is_blamed_on_its_own_line_only(queue_file):
    path = queue_file(REMOTE + "ssh_port: ssh")
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}, line 5: ssh_port: expected a whole number"):
        from_queue("q")


def test_a_syntax_error_does_not_quote_a_password(queue_file):
    queue_file("queue_type: REMOTE\nssh_password: hunter2: x\n")
    with pytest.raises(ValueError, match="line 2") as caught:
        from_queue()
    assert "hunter2" not in str(caught.value)


def test_other_keys_are_allowed_as_in_pysqa_but_not_in_silence(queue_file):
    queue_file(slurm_file("owner: lab\nmemory_max: None"))
    with pytest.warns(UserWarning, match=r"line 4: owner means nothing to SlurmManager"):
        assert from_queue("q").memory is None


@pytest.mark.parametrize(
    ("n", "options", "refusal"),
    [
        (9, {}, "9 cores (9 x 1 for each worker) is more than the 8 that queue 'q' allows (cores_max in"),
        (3, {"cpus": 3}, "9 cores"),
        (3, {}, "less than the 4 that queue 'q' requires"),
        (4, {"time": "61m"}, "01:01:00 is more than the 01:00:00"),
        (8, {"memory": "2G"}, "16G (8 x 2G for each worker) is more than the 8G"),
    ],
)
def test_a_request_outside_the_limits_is_refused(queue_file, n, options, refusal):
    queue_file(slurm_file("cores_min: 4\ncores_max: 8\nrun_time_max: 3600\nmemory_max: '8192'"))
    with pytest.raises(ValueError, match=re.escape(refusal)):
        from_queue("q", n, **options)
    assert from_queue("q", 8, time="1h", memory="1G").n == 8


def test_what_is_left_out_follows_the_limits(queue_file):
    queue_file(slurm_file("cores_min: 5\nrun_time_max: 2h\nmemory_max: 64"))
    assert (from_queue("q").n, from_queue("q", cpus=2).n, from_queue("q").time) == (5, 3, 7200)
    with pytest.raises(ValueError, match=r"line 6: memory_max: .* Add a unit"):
        from_queue("q", memory="1G")


@pytest.mark.parametrize(("kind", "seconds"), [("SLURM", 90), ("LSF", 5400)])
def test_a_time_limit_is_read_as_its_scheduler_reads_a_time(queue_file, kind, seconds):
    queue_file(f"queue_type: {kind}\nqueues:\n  q:\n    run_time_max: 1:30")
    assert from_queue("q").time == from_queue("q", time="1:30").time == seconds


def test_the_search_order(queue_file, tmp_path, monkeypatch):
    folders = [tmp_path / "etc", Path.home() / ".queues", Path.cwd() / ".queues", tmp_path / "named"]
    (Path.cwd() / "deeper").mkdir()
    monkeypatch.chdir("deeper")
    with pytest.raises(ValueError, match=r"No queue.yaml or clusters.yaml was found. Looked in \$WORKERS_QUEUES"):
        from_queue("q")
    for number, folder in enumerate(folders):
        queue_file(f"queue_type: SLURM\nqueues: {{q: {{account: a{number}}}, only{number}: }}", folder=folder)
        if folder == folders[-1]:
            monkeypatch.setenv("WORKERS_QUEUES", str(folder))
        assert from_queue("q").account == f"a{number}"
    assert from_queue("only0").account is None
    assert from_queue("q", config=folders[0]).account == from_queue("q", 1, folders[0] / "queue.yaml").account == "a0"
    with pytest.raises(ValueError, match=r"no queue 'only1' in .* Did you mean 'only0'"):
        from_queue("only1", config=folders[0])
    with pytest.raises(ValueError, match="No queue_primary"):
        from_queue()
    monkeypatch.setenv("WORKERS_QUEUES", str(tmp_path / "namde"))
    with pytest.raises(ValueError, match=r"\$WORKERS_QUEUES names .* does not exist. Did you mean 'named'"):
        from_queue("q")


def test_a_misnamed_file_is_pointed_out(queue_file):
    queue_file(FULL, "queues.yml")
    with pytest.raises(ValueError, match=r"queues.yml is not read under that name. Rename it to queue.yaml"):
        from_queue("gpu")


def test_another_users_folder_is_not_trusted(queue_file):
    require(os.geteuid() == 0, "giving a folder away needs root")
    queue_file(slurm_file("account: mine"))
    os.chown(queue_file(slurm_file("account: theirs"), folder=Path.cwd() / ".queues").parent, 12345, 12345)
    with pytest.warns(UserWarning, match="another user's"):
        assert from_queue("q").account == "mine"


def test_several_clusters(queue_file):
    for name in "abc":
        queue_file(
            f"queue_type: SLURM\naccount: {name}\nqueues: {{q: , {'p' if name == 'b' else 'r'}: }}", f"{name}.yaml"
        )
    queue_file("cluster_primary: b\ncluster: {a: a.yaml, b: b.yaml, c: c.yaml}", "clusters.yaml")
    assert [from_queue(name).account for name in ("q", "a/q", "c/r")] == ["b", "a", "c"]
    with pytest.raises(ValueError, match="'r' could be 'a/r' or 'c/r'"):
        from_queue("r")
    queue_file("cluster:\n  a: a.yml", "clusters.yaml")
    with pytest.raises(ValueError, match=r"clusters.yaml, line 2: a: there is no file .* Did you mean 'a.yaml'"):
        from_queue("q")
