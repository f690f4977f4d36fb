"""What templates are given, and what they may not do."""

import re
from pathlib import Path

import pytest

from managers import from_queue
from tests.managers.queues.support import TEMPLATE, templated


def test_pysqas_variables(queue_file):
    templated(queue_file)
    lines = from_queue("q", 3, cpus=2, memory="1500M", comment="mine").script().splitlines()
    expected = ["--job-name=workers-NAME", f"--chdir={Path.cwd()}", "--comment=mine", "--time=30", "--ntasks=6"]
    assert {f"#SBATCH {flag}" for flag in expected} <= set(lines)
    assert "--comment" not in from_queue("q").script()


@pytest.mark.parametrize(("printed", "expected"), [("{{memory_max}}G", "2G"), ("{{ memory_max }}", "1500M")])
def test_memory_comes_in_the_unit_that_the_template_prints(queue_file, printed, expected):
    templated(queue_file, f"#SBATCH --mem={printed}\n{{{{command}}}}")
    assert f"#SBATCH --mem={expected}\n" in from_queue("q", memory="1500M").script()


def test_a_bare_memory_limit_is_in_that_unit_too(queue_file):
    templated(queue_file, keys="memory_max: 4")
    with pytest.raises(ValueError, match=r"6G .* is more than the 4G"):
        from_queue("q", 2, memory="3G")


def test_a_templates_own_time_is_not_overruled_by_the_limit(queue_file):
    templated(queue_file, "#SBATCH --time=5\n{{command}}")
    assert from_queue("q").script().count("--time") == 1


def test_a_template_as_windows_saves_it(queue_file):
    templated(queue_file)
    clean = from_queue("q").script()
    queue_file("", "job.sh").write_bytes(f"\n{TEMPLATE}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert from_queue("q").script() == clean


@pytest.mark.parametrize("text", ["a b", "$(date)", "a\nb", "'", "*", "%j"])
def test_text_that_a_template_would_mangle_is_refused(queue_file, text):
    templated(queue_file)
    with pytest.raises(ValueError, match=r"cannot go into .*job.sh"):
        from_queue("q", comment=text)


@pytest.mark.parametrize(
    ("written", "use", "expected"),
    [
        ("false", "{% if x %}on{% else %}off{% endif %}", "off"),
        ("No", "{% if not x %}{{x}}{% endif %}", "No"),
        ("0", "{% if x %}on{% else %}off{% endif %}", "off"),
        ("'0'", "{% if x %}on{% endif %}", "on"),
        ("3", "{{ x * 2 if x > 2 }}", "6"),
        ("[1, 2]", "{{ x | sum }}", "3"),
        ("4", "{{ '-' + x + 'G' }}{{ 1 + x + 1 }}", "-4G6"),
        ("0123", "{{x}}", "0123"),
        ("3.10", "{{x}}", "3.10"),
        ("yes", "{{ x == 'yes' and x == true and x != false }}", "True"),
        ("2", "{{ x == '2' and x == 2 and not x != '2' }}", "True"),
    ],
)
def test_a_variable_means_what_it_looks_like_and_prints_as_written(queue_file, written, use, expected):
    templated(queue_file, f"echo [{use}]\n{{{{command}}}}", f"x: {written}")
    assert f"echo [{expected}]" in from_queue("q").script()


def test_a_template_may_print_its_limits_and_use_a_schedulers_own_words(queue_file):
    templated(queue_file, "echo [{{cores_max}} {{walltime}}]\n{{command}}", "cores_max: 24\nwalltime: 1:00:00")
    assert "echo [24 1:00:00]" in from_queue("q").script()


def test_an_option_is_a_variable_too(queue_file):
    templated(queue_file, "echo [{{gpus}} {{Account}}]\n{{command}}", "gpus: 2\naccount: lab")
    assert "echo [2 lab]" in from_queue("q").script()


@pytest.mark.parametrize(("key", "name"), [("Mail-User", "mail_user"), ("mail_user", "MAIL_USER"), ("Mail", "Mail")])
def test_a_variable_is_found_however_its_key_is_spelt(queue_file, key, name):
    templated(queue_file, f"echo [{{{{{name}}}}}]\n{{{{command}}}}", f"{key}: me")
    assert "echo [me]" in from_queue("q").script()
    assert "echo [you]" in from_queue("q", **{name: "you"}).script()


MISTAKES = {
    "{% if cores %}": "line 2: not valid Jinja2",
    "{{ cores | maxx }}": "line 2: not valid Jinja2: No filter named 'maxx'",
    "{{ run_tiem_max }}": "line 2: unknown variable 'run_tiem_max'. Did you mean 'run_time_max'?",
    "#SBATCH --mem={{ memory_max }}": "line 2: this line needs memory=",
    "{{ cores / 0 }}": "line 2: division by zero",
    "{{ job_name.__class__.__mro__ }}": "line 2: access to attribute '__class__'",
    "{% include 'other.sh' %}": "line 2: no loader",
    "{{ 'a' * 10**9 }}": "line 2: the result of * is too large",
    "{{ 9 ** 99999999 }}": "line 2: the result of ** is too large",
    "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}": "more than 100000 steps",
    "{% for a in range(99999) %}some text{% endfor %}": "more than 256 KiB",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_names_its_place(queue_file, line):
    templated(queue_file, f"{{{{command}}}}\n{line}")
    with pytest.raises(ValueError, match=f"job.sh.*{re.escape(MISTAKES[line])}"):
        from_queue("q")


@pytest.mark.parametrize(
    ("template", "refusal"),
    [("#!/bin/bash\n# {{command}}", "never runs"), ("#!/bin/tcsh\n{{command}}", "line 1: the script must be for bash")],
)
def test_a_template_that_could_start_no_worker(queue_file, template, refusal):
    templated(queue_file, template)
    with pytest.raises(ValueError, match=refusal):
        from_queue("q")
