"""Runs the operator's command on a critical incident."""

import contextlib
import logging
import os
import signal
import subprocess

import anyio
import anyio.to_thread
import msgspec

from dumpwatch.config import Action
from dumpwatch.errors import plain_json
from dumpwatch.model import Incident
from dumpwatch.store import Database, StateLostError

log = logging.getLogger(__name__)


class Actions:
    def __init__(self, database: Database) -> None:
        self.attempts = self.errors = 0
        self._database = database

    async def fire(self, action: Action | None, incident: Incident) -> None:
        """At most once per incident: the attempt is stored first, since stopping a job twice may hit the next one.

        It is stored with no action too, so that one that is configured later leaves old incidents alone.
        """
        try:
            if not await anyio.to_thread.run_sync(self._database.claim, f"action {incident.id}"):
                return
        except StateLostError:
            return
        if action is None:
            return
        self.attempts += 1
        log.warning("%s: incident %d: running %s", incident.run, incident.id, action.command[0])
        if failure := await _run(action, plain_json(msgspec.json.encode(incident)) + b"\n"):
            self.errors += 1
            log.error("%s: incident %d: the action %s %s", incident.run, incident.id, action.command[0], failure)


async def _run(action: Action, text: bytes) -> str | None:
    """What went wrong, if anything."""
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    try:
        process = await anyio.open_process(
            action.command, stdin=subprocess.PIPE, stdout=None, stderr=None, env=environment, start_new_session=True
        )
    except (OSError, ValueError) as error:
        return f"could not be started: {error}; mend action.command"
    try:
        with anyio.move_on_after(action.timeout_seconds):
            assert process.stdin
            with contextlib.suppress(anyio.BrokenResourceError, OSError):
                await process.stdin.send(text)
                await process.stdin.aclose()
            return f"ended with status {process.returncode}" if await process.wait() else None
        return f"was killed after {action.timeout_seconds:g} s; raise action.timeout_seconds if it needs longer"
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
