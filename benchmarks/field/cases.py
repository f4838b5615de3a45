"""What a case is. Needs only the standard library, so every peer can import it."""

import json
from pathlib import Path

CASES = {}


def case(severity=None, iteration=None, node="*", *, says="", never="", steps=10, level="mix", ranks=1, **more):
    """Register a function that builds a model, and returns it with a function that runs step `i` and gives its loss.

    With no `severity` the run is sound. `node` is a glob; `says` is a pattern for the incident's text, and `never` one
    that no incident may match, not even an `info`.
    `more` has fields that the incident must have, and `task` or `risk_level` for the dump.
    """

    def register(build):
        dump = {"steps": steps, "level": level, "ranks": ranks}
        dump |= {key: more.pop(key) for key in ("task", "risk_level") if key in more}
        fields = {"kind": "non_finite", "severity": severity, "iteration": iteration, **more} if severity else None
        CASES[build.__name__] = build, dump, {"fields": fields, "node": node, "says": says, "never": never}
        return build

    return register


def write_truth(folder, name, losses, spoilt):
    """`losses` and the names of the `spoilt` parameters are there for whoever checks the case against its truth."""
    truth = CASES[name][2] | {"losses": " ".join(f"{loss:.3g}" for loss in losses), "spoilt": spoilt}
    Path(folder, f"{name}.truth.json").write_text(json.dumps(truth) + "\n")
