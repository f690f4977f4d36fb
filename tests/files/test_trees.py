"""The stream of a file or a folder, written out from any point."""

import contextlib
import os
import random
import struct

import pytest

from workers import WorkersError
from workers.files import receipts, trees
from workers.protocol.codec import pack


def contents(root):
    listed = trees.Tree(str(root), is_input=False)
    return [entry._replace(modified=0) if entry.target else entry for entry in listed.entries], listed.read(
        len(listed.head), listed.size
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_transfer_that_is_cut_anywhere_goes_on_from_there(tmp_path, seed):
    dice, source = random.Random(seed), tmp_path / "source"
    for number in range(8):
        (path := source / dice.choice(["", "ü", "ü/b"]) / f"{number}\udcff").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(dice.randbytes(dice.choice([0, 1, 3000])))
        path.chmod(dice.choice([0o400, 0o755, 0o640]))
    (source / "link").symlink_to(path)
    tree, copy, sent = trees.Tree(str(source), is_input=False), tmp_path / "copy", []
    cut = dice.randrange(tree.size)
    with contextlib.closing(trees.Unpacker(str(copy))) as first:
        first.write(0, tree.read(0, cut))
    trees.unpack_from(lambda *span: sent.append(tree.read(*span)) or sent[-1], tree.size, str(copy), piece=100)
    assert contents(copy) == contents(source)
    assert sum(map(len, sent)) <= len(tree.head) + 100 + tree.size - cut


@pytest.mark.parametrize(("path", "target"), [("../out", ""), ("/out", ""), ("link", "../out")])
def test_a_listing_that_leaves_its_folder_is_refused(tmp_path, path, target):
    listing = pack((1, [("", 0o40755, 0, 0, ""), (path, 0o120777 if target else 0o100644, 0, 0, target)]))
    with pytest.raises(WorkersError, match="outside"):
        trees.Unpacker(str(tmp_path / "copy")).write(0, struct.pack("!Q", len(listing)) + listing)
    assert not os.listdir(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(WorkersError, match="later release"):
        trees.Unpacker(str(tmp_path)).write(0, struct.pack("!Q", len(pack((2, [])))) + pack((2, [])))


def test_a_log_of_receipts_does_not_grow_with_each_delivery(tmp_path, monkeypatch):
    monkeypatch.setattr(receipts, "_home", lambda: str(tmp_path))
    log = receipts._Log("results")
    for number in range(1000):
        log.add("wing.out", pack(number))
    assert receipts._Log("results").latest() == {"wing.out": pack(999)}
    assert sum(one.stat().st_size for one in tmp_path.iterdir()) < 100
