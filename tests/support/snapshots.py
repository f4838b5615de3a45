"""Reads snapshots as a user would, and kills a daemon that writes them. `benchmarks/pruning.py` does so for longer."""

import json
import os
import random
import signal
import time

import numpy as np

from tests.support.kit import Daemon, until


def snapshots(folder, trigger=None):
    """The manifests by folder, the oldest first. Each is checked to be whole."""
    found = {}
    for path in sorted(folder.glob("[!.]*")):
        manifest = json.loads((path / "manifest.json").read_text())
        files = {str(each.relative_to(path)): each.stat().st_size for each in path.rglob("*") if each.is_file()}
        del files["manifest.json"]
        assert (sorted(files), sum(files.values())) == (sorted(manifest["files"]), manifest["bytes"]), path
        if trigger in (None, manifest["trigger"]):
            found[path] = manifest
    return found


def record(snapshot, name, rank=0):
    (file,) = snapshot.glob(f"*/rank_{rank}/rdr/{name}.*")
    return {".json": lambda: json.loads(file.read_text()), ".npy": lambda: np.load(file)}.get(
        file.suffix, file.read_text
    )()


def kill_while_keeping(dump, state, kills, seed):
    """Returns how many kills left a snapshot unfinished, and how many a pruned folder."""
    chance, file, graph = random.Random(seed), state.with_suffix(".toml"), dump.root / "rank_0/Net/0"
    file.write_text(
        f"settle_seconds = 0.2\nrdr.min_interval_seconds = 0\nrdr.max_bytes = '20 MB'\n"
        f"[[run]]\npath = '{dump.root}'\nprune = {{keep_last = 2, keep_around_incident = 1}}"
    )
    iteration, pinned, caught = 0, set(), [0, 0]
    places = (state / "snapshots", dump.root / "rank_0")  # where unfinished work shows
    for kill in range(kills):
        for index in range(30):
            bad = index == 20 and kill % 3 == 0
            for number in range(37):
                dump.write(iteration, f"Add-op{number + 10}", [1.0])
            dump.step(iteration, bad)
            pinned |= {iteration - 1, iteration, iteration + 1} if bad else set()
            iteration += 1
        before = [set(place.glob(".*")) for place in places]
        with Daemon(state, "--config", file) as daemon:
            deadline = time.monotonic() + 5
            while time.monotonic() < deadline and set(places[kill % 2].glob(".*")) <= before[kill % 2]:
                daemon.process.send_signal(signal.SIGUSR1)
                time.sleep(0.003)
            time.sleep(chance.choice([0, chance.uniform(0, 0.01), chance.uniform(0, 0.2)]))
        snapshots(state / "snapshots")
        for index, place in enumerate(places):
            caught[index] += bool(set(place.glob(".*")) - before[index])
        left = {int(name): len(os.listdir(graph / name)) for name in os.listdir(graph)}
        assert set(left.values()) == {40} and left.keys() >= pinned | {iteration - 2, iteration - 1}
    with Daemon(state, "--config", file) as daemon:
        daemon.checked(40 * iteration)  # so nothing was deleted unchecked, and nothing counted twice
        until(lambda: set(map(int, os.listdir(graph))) == pinned | {iteration - 2, iteration - 1})
        until(lambda: os.listdir(dump.root / "rank_0") == ["Net"])
        critical = [each["id"] for each in daemon.incidents() if each["severity"] == "critical"]
        assert critical
        assert daemon.stop() == 0
    told = [number for each in snapshots(state / "snapshots", "incident").values() for number in each["incidents"]]
    assert sorted(told) == critical and not any((state / "snapshots").glob(".*"))
    return caught
