"""A folder is followed alike whether or not it is large enough for file events to stand in for listings."""

import os
import random
import shutil

import pytest

from dumpwatch.engine.discovery import listing
from tests.support.kit import Dump, npy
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


def life_of_steps(root, state, seed, folder):
    """The same for a run whose iterations come, are pruned, and are written again."""
    chance, found, present = random.Random(seed), [], []
    root.mkdir()
    live = Live(root, state)
    for turn in range(20):
        if len(present) > 2 and chance.random() < 0.3:
            shutil.rmtree(root / folder.format(present.pop(0)))
        else:
            gone = sorted(set(range(turn)) - set(present))
            present.append(gone[0] if gone and chance.random() < 0.3 else turn)
            (step := root / folder.format(present[-1])).mkdir(parents=True)
            path = step / f"Add.Add-op1.0.0.{1_700_000_000_000_000 + turn * 1000}.output.0.DefaultFormat.npy"
            path.write_bytes(npy([float("nan") if chance.random() < 0.2 else turn, 1.0]))
            os.utime(path, (1e9 + turn, 1e9 + turn))
        found.append(findings(live.settle()))
    live.close()
    return found


@pytest.mark.parametrize("folder", ["rank_0/Net/0/{}", "step{}"])
@pytest.mark.parametrize("events", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_iterations_are_found_as_in_a_short_run(tmp_path, monkeypatch, seed, events, folder):
    expected = life_of_steps(tmp_path / "short", tmp_path / "short-state", seed, folder)
    monkeypatch.setattr(listing, "LARGE", 1)
    if not events:
        monkeypatch.setattr(listing.INotify, "read", lambda *_, **__: [])
    assert life_of_steps(tmp_path / "long", tmp_path / "long-state", seed, folder) == expected


def test_a_new_iteration_of_a_long_run_takes_no_listing_of_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "LARGE", 10)
    monkeypatch.setattr(listing, "NAMES_PER_SECOND", 1e-3)
    dump = Dump(tmp_path / "dump").train(12)
    live = Live(dump.root, tmp_path / "state")
    live.settle()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(os.path.basename(path)) or listdir(path))
    dump.step(50)
    assert (live.poll().checked.iterations, "50" in listed, "0" in listed) == (13, True, False)
    live.close()
