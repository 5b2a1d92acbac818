"""Shares one time limit among the searches of a command."""

import time

_LEAST_SECONDS = 0.01


class TimeLimit:
    """Starts to run when it is made. Without a limit it is never spent, and every share is None."""

    def __init__(self, seconds: float | None) -> None:
        self._end = None if seconds is None else time.monotonic() + seconds

    def share(self, of_what_is_left: float = 1.0) -> float | None:
        if self._end is None:
            return None
        return max(of_what_is_left * (self._end - time.monotonic()), _LEAST_SECONDS)

    def allows(self, seconds: float = 0.0) -> bool:
        return self._end is None or time.monotonic() + seconds < self._end
