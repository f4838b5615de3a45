"""A flat folder is followed alike whether or not it is large enough for file events to stand in for listings."""

import os
import random

import pytest

from dumpwatch.engine.discovery import listing
from tests.support.kit import npy
from tests.support.live import Live, findings


def life(root, state, seed):
    """What the daemon has found after each of some random changes."""
    chance, found, present = random.Random(seed), [], []
    root.mkdir()
    live = Live(root, state)
    for turn in range(25):
        action = chance.choice(["add"] * 5 + ["half", "overwrite", "delete", "rename", "stray"]) if present else "add"
        data, path = npy([float("nan") if chance.random() < 0.2 else turn, 1.0]), root / f"t{turn}.npy"
        if action == "delete":
            present.pop(chance.randrange(len(present))).unlink()
        elif action == "stray":
            path.with_suffix(".npz").write_bytes(data)
        else:
            path = chance.choice(present) if action == "overwrite" else path
            present += [] if action == "overwrite" else [path]
            if action == "half":
                path.write_bytes(data[:-3])
                live.poll()
            written = root / ".part" if action == "rename" else path
            written.write_bytes(data)
            os.utime(written, (1e9 + turn, 1e9 + turn))
            written.rename(path)
        live.poll()
        found.append(findings(live.settle() if chance.random() < 0.2 else live.poll()))
    found.append(findings(live.settle()))
    live.close()
    return found


@pytest.mark.parametrize("events", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_any_changes_are_found_as_in_a_small_folder(tmp_path, monkeypatch, seed, events):
    expected = life(tmp_path / "small", tmp_path / "small-state", seed)
    monkeypatch.setattr(listing, "LARGE", 1)
    if not events:  # as for another host's writes
        monkeypatch.setattr(listing.INotify, "read", lambda *_, **__: [])
    assert life(tmp_path / "large", tmp_path / "large-state", seed) == expected


def test_a_new_file_in_a_large_folder_takes_no_listing(tmp_path, monkeypatch):
    (root := tmp_path / "flat").mkdir()
    for number in range(listing.LARGE + 1):
        (root / f"t{number}.npy").write_bytes(npy([1.0]))
    monkeypatch.setattr(listing, "NAMES_PER_SECOND", 1)
    live = Live(root, tmp_path / "state")
    live.settle()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or listdir(path))
    (root / "new.npy").write_bytes(npy([1.0]))
    assert (live.poll().checked.tensors, listed.count(str(root))) == (listing.LARGE + 2, 0)
    live.close()
