"""When the next call may start: the rate limit, retries, and giving up on a service that is down."""

import threading
import time
from collections.abc import Callable

import tenacity

from mev_wan.vlm.questions import Answer, Failure

FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 60.0  # seconds
LONGEST_RETRY_AFTER = 600.0  # a longer wait means a spent quota, which a later run should meet
OUTAGE = 20  # questions in a row that spend all their retries on the service's errors


class Pacer:
    """Shared by all the threads of one run."""

    def __init__(self, per_minute: float | None, retries: int) -> None:
        self._interval, self._retries = 60 / per_minute if per_minute else 0.0, retries
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._next_start, self._failed_in_a_row = 0.0, 0
        self._refusal = Failure("service", "not asked: the run was stopped")

    def stop(self) -> None:
        """End every wait, and start no more calls."""
        self._stopped.set()

    def call(self, ask: Callable[[], Answer | Failure]) -> Answer | Failure:
        """`ask`, repeated while it fails in a way that may pass."""
        outcome = tenacity.Retrying(
            retry=tenacity.retry_if_result(_may_pass),
            stop=tenacity.stop_after_attempt(self._retries + 1),
            wait=tenacity.wait_exponential(FIRST_BACKOFF, LONGEST_BACKOFF) + tenacity.wait_random(0, FIRST_BACKOFF),
            sleep=self._sleep,
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )(self._attempt, ask)
        with self._lock:
            down = isinstance(outcome, Failure) and outcome.transient and outcome.reason == "service"
            self._failed_in_a_row = self._failed_in_a_row + 1 if down else 0
            if self._failed_in_a_row == OUTAGE:
                self._refusal = Failure("service", f"given up after {OUTAGE} failures in a row, the last {outcome}")
                self.stop()
        return outcome

    def _attempt(self, ask: Callable[[], Answer | Failure]) -> Answer | Failure:
        if not self._wait_for_turn():
            return self._refusal
        outcome = ask()
        if isinstance(outcome, Failure) and outcome.retry_after and _may_pass(outcome):
            with self._lock:  # the limit is the account's, so every thread waits
                self._next_start = max(self._next_start, time.monotonic() + outcome.retry_after)
        return outcome

    def _wait_for_turn(self) -> bool:
        while not self._stopped.is_set():
            with self._lock:
                now = time.monotonic()
                if (wait := self._next_start - now) <= 0:
                    self._next_start = now + self._interval
                    return True
            self._sleep(wait)
        return False

    def _sleep(self, seconds: float) -> None:
        self._stopped.wait(min(seconds, threading.TIMEOUT_MAX))


def _may_pass(outcome: Answer | Failure) -> bool:
    return isinstance(outcome, Failure) and outcome.transient and (outcome.retry_after or 0) <= LONGEST_RETRY_AFTER
