"""What a pair is, and how its runs are made. Needs only the standard library, so every peer can import it."""

import atexit
import json
import os
import shutil
import sys
import traceback
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    base: dict
    other: dict
    truth: dict


def pair(group, both, other, cause=None, iteration=None, where="", base=None):
    """`both` are the settings that the runs share. With no `cause` they are equal but for rounding.

    `where` is a pattern for the node, its module or its line of code, in either run. `iteration` may list several.
    """
    iterations = iteration if isinstance(iteration, list) else [iteration]
    truth = {"group": group, "source": both["source"], "cause": cause, "iterations": iterations, "where": where}
    return Pair(both | (base or {}), both | other, truth)


def in_fork(work, *arguments):
    """Starts it, and gives a function that waits. Forks pay for the framework's import only once."""
    if not (child := os.fork()):
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        atexit._run_exitfuncs()
        os._exit(0)
    return lambda: os.waitpid(child, 0)[1] == 0


def make(pairs, train):
    """The command line of a module of pairs: `FOLDER [NAME...]`. It trains the runs that the folder lacks."""
    folder, wanted = Path(sys.argv[1]).absolute(), sys.argv[2:]
    for name, (base, other, truth) in pairs.items():
        own = folder / name
        if (wanted and name not in wanted) or (own / "truth.json").exists():
            continue
        own.mkdir(parents=True, exist_ok=True)
        for side, settings in (("base", base), ("other", other)):
            if settings is None:  # another framework makes it
                continue
            shutil.rmtree(own / side, ignore_errors=True)
            ranks = range(settings.get("ranks", 1))
            waits = [in_fork(train, own / side, rank, settings) for rank in ranks]
            if False in [wait() for wait in waits]:
                print(f"{name}: the {side} run failed", file=sys.stderr)
                break
        else:
            if truth:
                (own / "truth.json").write_text(json.dumps(truth) + "\n")
