"""Machine specs and machine files."""

import pytest

from managers import SSHManager

FILE = "# the lab\n4*me@big:2222\n\n  small   # by the window\nauto*[::1]:22\n2 * small 10.0.0.5:9000\n"


@pytest.mark.parametrize(
    ("specs", "hosts"),
    [
        ("a", [("a", 1)]),
        (["a", ("me@b:1", 8), ["c:65535", "auto"]], [("a", 1), ("me@b:1", 8), ("c:65535", "auto")]),
        (["3*a", "b", ("a", 2)], [("a", 5), ("b", 1)]),
        ({"a": 2}, [("a", 2)]),
        (
            ["[2001:db8::1]:22", "me@::1", "10.0.0.1 10.0.1.1"],
            [("[2001:db8::1]:22", 1), ("me@[::1]", 1), ("10.0.0.1", 1)],
        ),
        (["a slots=4 max_slots=8", "2*n[09-10,3]x"], [("a", 4), ("n09x", 2), ("n10x", 2), ("n3x", 2)]),
        ("me@r[1-2]n[1-2]:22", [(f"me@r{rack}n{node}:22", 1) for rack in (1, 2) for node in (1, 2)]),
        (["me@uni.edu@gate"], [("me@uni.edu@gate", 1)]),
    ],
)
def test_specs(specs, hosts):
    assert SSHManager(specs).hosts == hosts


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        *((f"a:{port}", "port must be") for port in ("-1", "0", "65536", "ssh", "")),
        *((spec, "not of the form") for spec in ("a:1:2", "[::1", "", "me@", "4*")),
        *((spec, "not a host name") for spec in ("-v", "a;b", "[a]", "a,b")),
        ("$me@a", "not a user name"),
        *((spec, r"write a count as 4\*a") for spec in ("a 4", "a cpus=4", "a b")),
        *((spec, "at least 1") for spec in ("0*a", ("a", -1))),
        *((spec, "whole number or 'auto'") for spec in ("a*4", ("a", "many"))),
        (("2*a", 2), "count twice"),
        ("2*a slots=2", "count twice"),
        ("n[4-1]", "runs backwards"),
        *((spec, "more than 100,000 hosts") for spec in ("n[1-99999999999999999999]", "r[1-999]n[1-999]")),
        (("first", "auto"), "'auto' cannot be added"),
    ],
)
def test_malformed_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        SSHManager(["first", spec])


@pytest.mark.parametrize("specs", [4, [4], ("a", 4), [("a", 1.5)], [("a", True)], [("a", None)], [("a", 1, 2)]])
def test_specs_of_the_wrong_type(specs):
    with pytest.raises(TypeError):
        SSHManager(specs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_machine_file(tmp_path, encoding, newline):
    (tmp_path / "machines").write_text(FILE, encoding=encoding, newline=newline)
    assert SSHManager.from_file(tmp_path / "machines").hosts == [("me@big:2222", 4), ("small", 3), ("[::1]:22", "auto")]


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\n\nb:0\n", "machines, line 3: 'b:0'"), ("# none\n", "names no host"), ("a\n" * 600_000, "larger than 1 MiB")],
    ids=["bad line", "empty", "huge"],
)
def test_bad_machine_files(tmp_path, text, message):
    (tmp_path / "machines").write_text(text)
    with pytest.raises(ValueError, match=message):
        SSHManager.from_file(tmp_path / "machines")


def test_a_number_that_may_be_a_count_or_a_port_is_refused(tmp_path):
    (tmp_path / "machines").write_text("node1:4\n")
    with pytest.raises(ValueError, match=r"line 1: .*Write 4\*node1 for the first, or 1\*node1:4 for the second"):
        SSHManager.from_file(tmp_path / "machines")
    (tmp_path / "machines").write_text("1*a:4\nb:22\nc:443\n")
    assert SSHManager.from_file(tmp_path / "machines").hosts == [("a:4", 1), ("b:22", 1), ("c:443", 1)]


def test_no_hosts():
    with pytest.raises(ValueError, match="empty"):
        SSHManager([])
