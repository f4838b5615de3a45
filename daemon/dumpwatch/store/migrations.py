"""Brings the state of an earlier release up to today's format, one version at a time.

A migration describes two formats that no longer change. So it works on plain values, and uses none of today's structs.
"""

import re
import sqlite3
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import msgpack


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """From `version` on. Each step is one transaction, so a daemon that is killed leaves one format or the next."""
    while version in MIGRATIONS:
        with connection:
            connection.execute("BEGIN")
            MIGRATIONS[version](connection)
            version += 1
            connection.execute(f"PRAGMA user_version = {version}")


def _from_1(connection: sqlite3.Connection) -> None:
    """Tensors gain a source and a declaration. Checkpoints hold the findings of all kinds in one shape.

    Steps say which lane and stint they belong to. There are four more tables.
    """
    connection.execute("ALTER TABLE tensors ADD COLUMN source TEXT")
    connection.execute("ALTER TABLE tensors ADD COLUMN declaration BLOB")
    connection.execute("CREATE TABLE skimmed (run INT, step INT, scalars BLOB, UNIQUE (run, step))")
    connection.execute(
        "CREATE TABLE curves (run INT, id INT, rank INT, level INT, size INT, points BLOB, UNIQUE (run, id))"
    )
    connection.execute("CREATE TABLE saved (run INT, path TEXT, execution INT, iterations INT, UNIQUE (run, path))")
    connection.execute("CREATE TABLE first_hits (run INT, watchpoint TEXT, hits BLOB, UNIQUE (run, watchpoint))")
    for key in connection.execute("SELECT DISTINCT run, watchpoint FROM hits").fetchall():
        earliest = "SELECT body FROM hits WHERE run = ? AND watchpoint = ? ORDER BY iteration, id LIMIT 20"
        hits = [(0, msgspec.Raw(body)) for (body,) in connection.execute(earliest, key)]
        connection.execute("INSERT INTO first_hits VALUES (?, ?, ?)", [*key, msgpack.encode(hits)])
    connection.create_function("source_of", 1, lambda body: _source_in_1(msgpack.decode(body)))
    connection.execute("UPDATE tensors SET source = source_of(body)")
    connection.create_function("header_of", 1, lambda body: msgpack.encode(_header_from_1(msgpack.decode(body))))
    connection.execute("UPDATE steps SET head = header_of(head)")
    for (row,) in connection.execute("SELECT rowid FROM checkpoints").fetchall():
        (state,) = connection.execute("SELECT state FROM checkpoints WHERE rowid = ?", [row]).fetchone()
        try:
            state = msgpack.encode(_checkpoint_from_1(msgpack.decode(state)))
        except (msgspec.DecodeError, KeyError):
            continue  # the judge passes over a checkpoint that it cannot read
        connection.execute("UPDATE checkpoints SET state = ? WHERE rowid = ?", [state, row])


def _source_in_1(tensor: dict[str, Any]) -> str:
    if tensor["label"]:
        return "msprobe"
    return "plain" if re.fullmatch("Tensor(Dump)?", tensor["op_type"]) else "mindspore"


def _header_from_1(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept no times of files. Made-up ones, early in 1970, keep its steps and executions in their order."""
    folder, execution = header["folders"][0], header.get("execution", 0)
    timed = folder.count(b"/") > 1 or folder.endswith(b"/debug_files")
    worker = re.search(rb"proc[0-9]+$", folder)
    return header | {
        "lane": "timed" if timed else worker[0].decode() if worker else "",
        "order": "timed" if timed else "numbered" if b"step" in folder else "loose",
        "stint": -1 - execution,
        "written": header["start"] if timed else 10**11 * (1 + execution) + header.get("ordinal", 0),
    }


def _checkpoint_from_1(old: dict[str, Any]) -> dict[str, Any]:
    """It is now one stint's, so the episodes of earlier executions go. They live on as stored incidents."""
    memory = old["memory"]
    memory["episodes"] = [each for each in memory["episodes"] if each["incident"]["execution"] == memory["execution"]]
    for episode in (*memory["episodes"], *([memory["series"]["episode"]] if memory["series"] else ())):
        if origin := episode["origin"]:
            episode |= {"position": origin["position"], "certain": origin["certain"]}
        episode["family"] = "absorbed" if episode["family"] == "new" else episode["family"]
    memory["usual"] = {tensor: known for tensor, known in memory["usual"].items() if known[1] != "new"}
    if memory["iteration"] is not None:
        stride, (execution, first) = memory["stride"] or 1, memory["since"]
        first = first if execution == memory["execution"] else memory["iteration"] % stride
        memory["checked"] = [(first, memory["iteration"], stride)]
    if not old["detectors"]:
        return {"memory": memory, "detectors": None}
    detectors = msgpack.decode(old["detectors"])
    for state in detectors["states"].values():
        state["episodes"] = [
            {"incident": incident} for incident in state["episodes"] if incident["execution"] == memory["execution"]
        ]
    spike, drift = detectors["states"]["spike"], detectors["states"]["replica_drift"]
    spike["lead"] = spike["lead"] and {"incident": spike["lead"]}
    for finding in (*spike["episodes"], *filter(None, [spike["lead"]])):
        incident = finding["incident"]
        finding["certain"] = (incident["reason"] or "").startswith("The large values arrived in the batch")
        finding["rule"] = "batch_leapt" if finding["certain"] else ""
        finding["mild"] = [incident["execution"], incident["iteration"]] in spike["mild"]
    drift["drifts"] = [each for each in drift["drifts"] if each["finding"]["execution"] == memory["execution"]]
    drift["episodes"] = [{"incident": each["finding"], "witness": each["tensor"]} for each in drift["drifts"]]
    drift["watches"] = {(each["finding"]["execution"], each["finding"]["iteration"]): each for each in drift["drifts"]}
    return {"memory": memory, "detectors": detectors}


MIGRATIONS: dict[int, Callable[[sqlite3.Connection], None]] = {1: _from_1}
"""By the version that each reads. It writes the next."""
