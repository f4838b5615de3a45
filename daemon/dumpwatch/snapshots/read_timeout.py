"""Waits only so long for a dump's file server. A read that hangs cannot be cancelled, so it gets a thread."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class HungError(Exception):
    """The dump did not answer in time."""


class ReadTimeout:
    def __init__(self, seconds: float = 5.0) -> None:
        self.seconds = seconds
        """Any thread may shorten it, also for a call that is under way."""
        self._stuck: dict[str, threading.Thread] = {}

    def call(self, root: str, work: Callable[[], T]) -> T:
        """The result of `work`, or HungError. While an earlier call on `root` hangs, no other is begun."""
        if root in self._stuck and self._stuck[root].is_alive():
            raise HungError("the run's folder does not answer")
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        thread, began = threading.Thread(target=run, name="snapshot reader", daemon=True), time.monotonic()
        thread.start()
        while not wait([future], 0.05).done:
            if time.monotonic() - began > self.seconds:
                self._stuck[root] = thread
                raise HungError(f"the run's folder did not answer within {self.seconds:g} s")
        return future.result()
