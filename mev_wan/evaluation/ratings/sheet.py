"""The blind rating sheet: writing the folder for raters and its key, and reading a sheet that has been filled in."""

import random
import reprlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from mev_wan.data.annotations.formats.cells import read_number, read_rows
from mev_wan.data.annotations.labels import TRUTH
from mev_wan.errors import InputError, located
from mev_wan.evaluation.methods import Method, check_comparable
from mev_wan.evaluation.playback import Playback
from mev_wan.evaluation.protocol.prompts import Asked
from mev_wan.evaluation.protocol.scoring import BEST, WORST, Judgement
from mev_wan.evaluation.results.read import VideoResult
from mev_wan.files.atomic import atomic_path
from mev_wan.files.content import hash_file, hash_value
from mev_wan.files.spreadsheet import write_table
from mev_wan.files.stored import write_stored
from mev_wan.progress import track

KINDS = {"happens": "eea", "order": "eoa", "timing": "tga", "transition": "btc"}  # a unit's first word, and its score
SHEET, VIDEOS = "sheet.csv", "videos"
HEADER = ("item", "video", "answer", "question")  # the long text is last, so that a spreadsheet shows all of it
UNANSWERED = frozenset({"", "-", "?", "n/a", "na", "skip"})
_NEEDED = ("item", "answer")


class RatedVideo(BaseModel):
    method: str
    prompt_key: str
    story: str
    seed: int
    judge: dict[str, float]  # by unit; 1 for yes and 0 for no, or a rating from 1 to 5
    video_hash: str | None = None
    asked: Asked = Asked()


class Key(BaseModel):
    format_version: Literal[1] = 1
    videos: dict[str, RatedVideo]  # by the name that raters see

    def items(self) -> dict[str, "Item"]:
        """By the id in the sheet."""
        return {f"{name}-{unit}": Item(name, unit) for name, video in self.videos.items() for unit in video.judge}


class Item(NamedTuple):
    video: str
    unit: str  # such as order-1-3

    @property
    def metric(self) -> str:
        return KINDS.get(self.unit.partition("-")[0], "")


def questions(result: VideoResult, seconds: float) -> Iterator[tuple[str, str]]:
    """Each question's id and text. Our own words are ASCII, so they survive any encoding of the sheet."""
    captions = {number: f"[{' '.join(event.caption.split())}]" for number, event in enumerate(result.events, 1)}
    for n, event in enumerate(result.events, 1):
        span = f"{event.start * seconds:.1f} s to {event.end * seconds:.1f} s"
        yield f"happens-{n}", f"Yes or no: does this visibly happen, at any time? {captions[n]}"
        yield f"timing-{n}", f"Yes or no: from {span}, does the video mainly show this? {captions[n]}"
    for i, j in combinations(captions, 2):
        yield f"order-{i}-{j}", f"Yes or no: do both happen, in this order? {captions[i]} then {captions[j]}"
    for n in list(captions)[:-1]:
        scale = "1 (broken or unrelated) to 5 (smooth and logical)"
        yield f"transition-{n}", f"{scale}: how does it go from {captions[n]} to {captions[n + 1]}?"


def answers_of(judged: Judgement) -> dict[str, float]:
    return (
        {f"happens-{n}": float(verdict.ok) for n, verdict in enumerate(judged.executed, 1)}
        | {f"timing-{n}": float(verdict.ok) for n, verdict in enumerate(judged.grounded, 1)}
        | {f"order-{i}-{j}": float(verdict.ok) for (i, j), verdict in judged.pairs.items()}
        | {f"transition-{n}": rating.score for n, rating in enumerate(judged.boundaries, 1)}
    )


def write_sheet(methods: Sequence[Method], out: Path, key_file: Path, prompts: int = 128, seed: int = 0) -> Key:
    """One video of each method for each of up to `prompts` prompts that all of them have an answer for."""
    if key_file.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{key_file}: the key must not be in the folder that raters get")
    for path in (out, key_file):
        if path.exists() and (path == key_file or not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{path}: it exists, and a sheet or a key is never replaced; choose another name")
    check_comparable(methods)
    chosen = _draw(methods, prompts, random.Random(seed))
    for _, result in chosen:
        if not result.has_captions:
            raise InputError(f"{result.video_path}: its result holds no captions; give the prompts with `records`")
    hashes = {result.video: hash_file(result.video) for _, result in chosen if result.video.is_file()}
    # Names depend on all the videos and questions, so that a sheet read with another sheet's key is refused.
    draw = hash_value([(method, r.prompt_key, r.seed, hashes.get(r.video), r.asked) for method, r in chosen])

    key, rows = Key(videos={}), []
    with atomic_path(key_file, durable=True) as key_draft, atomic_path(out.resolve()) as draft:
        for number, (method, result) in enumerate(track(chosen, "Copying videos"), 1):
            name = f"v{number:04d}-{hash_value([draw, number])[:5]}"
            playback = Playback.open(result.video)
            playback.write(draft / VIDEOS / f"{name}.mp4")  # a plain copy's tags and subtitles could name the method
            rows += [(f"{name}-{unit}", f"{name}.mp4", "", text) for unit, text in questions(result, playback.seconds)]
            assert result.judgement is not None
            key.videos[name] = RatedVideo(
                method=method,
                prompt_key=result.prompt_key,
                story=result.story,
                seed=result.seed,
                judge=answers_of(result.judgement),
                video_hash=hashes[result.video],
                asked=result.asked,
            )
        write_table(draft / SHEET, HEADER, rows)
        write_stored(key_draft, key)
    return key


def _draw(methods: Sequence[Method], count: int, rng: random.Random) -> list[tuple[str, VideoResult]]:
    if count < 1:
        raise InputError(f"a sheet needs at least one prompt, not {count}")
    judged: dict[str, dict[str, dict[int, VideoResult]]] = defaultdict(lambda: defaultdict(dict))
    for method in methods:
        for result in method.results:
            if result.judgement:
                judged[result.prompt_key][method.name][result.seed] = result
    if not (shared := sorted(prompt for prompt, own in judged.items() if len(own) == len(methods))):
        raise InputError("no prompt has an answer from the judge for every method")
    chosen = []
    for prompt in rng.sample(shared, min(count, len(shared))):
        common = set.intersection(*map(set, judged[prompt].values()))
        pick = rng.random()  # one for all methods, so that they get the same seed where they can
        for name, by_seed in judged[prompt].items():
            seeds = sorted(common or by_seed)
            chosen.append((name, by_seed[seeds[int(pick * len(seeds))]]))
    rng.shuffle(chosen)
    return chosen


def read_filled(path: Path, key: Key) -> dict[Item, float]:
    """The questions that have an answer. Rows may be in any order, and other columns are passed over."""
    items, answers, lines = key.items(), dict[Item, float](), dict[Item, int]()
    with located(path):
        for line, row in read_rows(path, _NEEDED, lambda column: column.key in _NEEDED):
            name, text = (str(row.get(column, "")).strip() for column in _NEEDED)
            with located(f"line {line}"):
                if not text:
                    continue  # unanswered, or a rater's own note
                if (item := items.get(name.lower())) is None:
                    raise InputError(f"the key has no item {reprlib.repr(name)}; is it the key of this sheet?")
                if (answer := _answer(text, item)) is not None:
                    first = lines.setdefault(item, line)
                    if answers.setdefault(item, answer) != answer:
                        raise InputError(f"line {first} gives {name} another answer; give each rater's own file")
        if not answers:
            raise InputError("its answer column is empty")
    return answers


def _answer(text: str, item: Item) -> float | None:
    if (word := text.lower().rstrip(".")) in UNANSWERED:
        return None
    number = read_number(word.removesuffix("/5"))
    if item.metric == "btc":
        if not isinstance(number, float) or not WORST <= number <= BEST:
            raise InputError(f"a transition is rated from 1 to 5, not {reprlib.repr(text)}")
        return number
    if (truth := TRUTH.get(word, TRUTH.get(str(read_number(word))))) is None:
        raise InputError(f"the answer must be yes or no, not {reprlib.repr(text)}")
    return float(truth)
