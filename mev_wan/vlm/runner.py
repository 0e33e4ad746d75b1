"""Asking many questions, and paying for none twice."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryFile

from mev_wan.errors import InputError
from mev_wan.progress import track
from mev_wan.timeline.frames import check_positive
from mev_wan.vlm.model import VisionLanguageModel
from mev_wan.vlm.pacing import Pacer
from mev_wan.vlm.questions import Answer, Failure, Question
from mev_wan.vlm.specs import open_model
from mev_wan.vlm.store import AnswerStore

MAX_CONCURRENCY = 100  # the size of httpx's pool of connections
Outcome = Answer | Failure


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
    saved, pacer = AnswerStore(store, model), Pacer(per_minute, retries)
    keys, outcomes, pending = _look_up(saved, questions)

    def settle(key: str) -> None:
        outcomes[key] = outcome = pacer.call(lambda: model.ask(pending[key]))
        if isinstance(outcome, Answer):
            saved.save(key, outcome)

    if pending:
        model.check()
        Path(store).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=store).close()  # find out before paying that nothing can be saved
        threads = min(concurrency, len(pending)) if model.concurrent else 0
        with closing(_settled(settle, list(pending), threads, pacer)) as done:
            for _ in track(done, title, total=len(outcomes) + len(pending), initial=len(outcomes), unit="call"):
                pass
    return [key if isinstance(key, Failure) else outcomes[key] for key in keys]


def count_unanswered(model: VisionLanguageModel | str, questions: Sequence[Question], store: Path) -> int:
    """The calls that `ask_all` would make if none failed. Loads no model, needs no key and writes nothing."""
    return len(_look_up(AnswerStore(store, open_model(model) if isinstance(model, str) else model), questions)[2])


def check_limits(concurrency: int, per_minute: float | None, retries: int) -> None:
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InputError(f"concurrency must be between 1 and {MAX_CONCURRENCY}, not {concurrency}")
    if retries < 0:
        raise InputError(f"retries must be 0 or more, not {retries}")
    if per_minute is not None:
        check_positive(per_minute=per_minute)


def _look_up(
    saved: AnswerStore, questions: Sequence[Question]
) -> tuple[list[str | Failure], dict[str, Outcome], dict[str, Question]]:
    """Each question's key (or why it has none), then by key the saved answers and the questions left to ask."""
    keys: list[str | Failure] = []
    outcomes: dict[str, Outcome] = {}
    pending = {}
    for question in track(questions, "Looking for saved answers", delay=2, leave=False):
        try:
            key = saved.key(question)
        except InputError as error:
            keys.append(Failure("unreadable", str(error)))
            continue
        keys.append(key)
        if answer := saved.load(key, question):
            outcomes[key] = answer
        else:
            pending[key] = question
    return keys, outcomes, pending


def _settled(settle: Callable[[str], None], keys: list[str], threads: int, pacer: Pacer) -> Generator[None, None, None]:
    """Yields once for each key. The threads are daemons, unlike an executor's, so that a second Ctrl-C can exit."""
    if not threads:
        for key in keys:
            settle(key)
            yield
        return
    waiting, ended = deque(keys), SimpleQueue[BaseException | None]()

    def work() -> None:
        while True:
            try:
                key = waiting.popleft()
            except IndexError:
                return
            try:
                settle(key)
                ended.put(None)
            except BaseException as error:
                pacer.stop()
                ended.put(error)

    workers = [threading.Thread(target=work, daemon=True) for _ in range(threads)]
    try:
        for worker in workers:
            worker.start()
        for _ in keys:
            if error := ended.get():
                raise error
            yield
    except KeyboardInterrupt:
        pacer.stop()
        print("\nSaving the calls in flight. Press Ctrl-C again to abandon them.", file=sys.stderr)
        raise
    finally:
        waiting.clear()
        pacer.stop()
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
