"""Asking many questions at once, within a rate limit and with retries. A saved answer is never asked for again."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import tenacity

from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.frames import check_positive
from mev_wan.vlm.model import Failure, Outcome, Question, VisionLanguageModel
from mev_wan.vlm.specs import open_model
from mev_wan.vlm.store import AnswerStore

MAX_CONCURRENCY = 100  # the size of httpx's pool of connections
FIRST_BACKOFF, LONGEST_BACKOFF = 1.0, 60.0  # seconds
LONGEST_RETRY_AFTER = 600.0  # a longer wait means that the quota is spent, so the call fails
OUTAGE = 20  # after this many questions in a row fail on the service's errors, the run gives up

logger = logging.getLogger(__name__)


def ask_all(
    model: VisionLanguageModel,
    questions: Sequence[Question],
    store: Path,
    *,
    concurrency: int = 8,
    per_minute: float | None = None,
    retries: int = 4,
    title: str = "Asking",
) -> list[Outcome]:
    """An outcome for each question, in order. Answers are saved in `store` as they arrive, and are reused from it.

    Failures are not saved, so a rerun asks those again. Equal questions share one call.
    """
    check_limits(concurrency, per_minute, retries)
    saved, pacer = AnswerStore(store, model, questions), Pacer(per_minute, retries)
    pending = saved.pending

    def ask(key: str) -> BaseException | None:
        try:
            saved.add(key, pacer.call(lambda: model.ask(pending[key])))
        except BaseException as error:  # returned, since a ThreadPool hangs on one such as SystemExit
            pacer.stopped.set()
            return error
        return None

    if pending:
        model.check()
        Path(store).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=store).close()  # an unwritable store must fail before any call is paid for
        with _threads(min(concurrency, len(pending)), pacer) if model.concurrent else nullcontext(map) as run:
            counts = {"total": len(saved.outcomes) + len(pending), "initial": len(saved.outcomes)}
            for error in filter(None, track(run(ask, pending), title, unit="call", **counts)):
                raise error
    return [saved.outcomes[key] for key in saved.keys]


def count_unanswered(model: VisionLanguageModel | str, questions: Sequence[Question], store: Path) -> int:
    """The calls that `ask_all` would make if none failed. Loads no model, needs no key and writes nothing."""
    return len(AnswerStore(store, open_model(model) if isinstance(model, str) else model, questions).pending)


def check_limits(concurrency: int, per_minute: float | None, retries: int) -> None:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InputError(f"concurrency must be between 1 and {MAX_CONCURRENCY}, not {concurrency}")
    if retries < 0:
        raise InputError(f"retries must be 0 or more, not {retries}")
    if per_minute is not None:
        check_positive(per_minute=per_minute)


class Pacer:
    """Decides when each call may start. All the threads of a run share one."""

    def __init__(self, per_minute: float | None, retries: int) -> None:
        self._interval, self._retries = 60 / per_minute if per_minute else 0.0, retries
        self._lock = threading.Lock()
        self.stopped = threading.Event()  # setting it ends every wait, and no more calls start
        self._next_start, self._failed_in_a_row = 0.0, 0
        self._refusal = Failure("service", "not asked: the run was stopped")

    def call(self, ask: Callable[[], Outcome]) -> Outcome:
        """Call `ask`, and retry it after a transient failure."""
        outcome = tenacity.Retrying(
            retry=tenacity.retry_if_result(_is_retriable),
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
                self.stopped.set()
        return outcome

    def _attempt(self, ask: Callable[[], Outcome]) -> Outcome:
        while not self.stopped.is_set():
            with self._lock:
                if (wait := self._next_start - time.monotonic()) <= 0:
                    self._next_start = time.monotonic() + self._interval
                    break
            self._sleep(wait)
        else:
            return self._refusal
        outcome = ask()
        if isinstance(outcome, Failure) and outcome.retry_after and _is_retriable(outcome):
            with self._lock:  # the limit applies to the account, so every thread waits
                self._next_start = max(self._next_start, time.monotonic() + outcome.retry_after)
        return outcome

    def _sleep(self, seconds: float) -> None:
        self.stopped.wait(min(seconds, threading.TIMEOUT_MAX))


def _is_retriable(outcome: Outcome) -> bool:
    return isinstance(outcome, Failure) and outcome.transient and (outcome.retry_after or 0) <= LONGEST_RETRY_AFTER


@contextmanager
def _threads(count: int, pacer: Pacer) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` on threads, which finishes the calls in flight on the way out.

    A ThreadPool's threads are daemons, unlike a ThreadPoolExecutor's, so a second Ctrl-C can end the process.
    """
    pool = ThreadPool(count)
    try:
        yield pool.imap_unordered
    except KeyboardInterrupt:
        logger.warning("Saving the calls in flight. Press Ctrl-C again to abandon them.")
        raise
    finally:
        pacer.stopped.set()
        pool.close()
        pool.join()
