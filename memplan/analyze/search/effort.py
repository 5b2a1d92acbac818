"""Decides how long each stage of a search goes on: a fixed number of rounds, or a share of a time limit."""

import threading
import time
from collections.abc import Iterator

from memplan.progress import Progress


class Effort:
    """How long a search may go on. Without a time limit it reads no clock, so its plan is repeatable."""

    def __init__(self, time_limit_seconds: float | None, progress: Progress) -> None:
        self._limit_seconds = time_limit_seconds
        self._progress = progress
        self._started = time.monotonic()
        self.done_share = 0.0
        self.cancelled = threading.Event()

    @property
    def has_limit(self) -> bool:
        return self._limit_seconds is not None

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started

    def rounds(self, count: int, until_share: float) -> Iterator[float]:
        """Yields how far along the stage is, from 0 to 1. It ends at `until_share` of the whole search."""
        start_share = self.done_share
        stage_started = self.elapsed_seconds
        done = 0
        while not self.cancelled.is_set():
            if self._limit_seconds is None:
                along = done / count
            else:
                stage_seconds = until_share * self._limit_seconds - stage_started
                along = (self.elapsed_seconds - stage_started) / stage_seconds if stage_seconds > 0 else 1.0
            if along >= 1:
                return
            self.done_share = max(self.done_share, start_share + along * (until_share - start_share))
            self._progress.search(self.done_share)
            yield along
            done += 1
