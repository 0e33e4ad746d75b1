"""The methods to compare: each a name and its judged videos."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from mev_wan.errors import InputError, printable
from mev_wan.evaluation.protocol.prompts import Asked, Prompt
from mev_wan.evaluation.protocol.videos import check_sidecar
from mev_wan.evaluation.quality.measurements import saved_scores
from mev_wan.evaluation.results.read import VideoResult, check_judged_videos, read_results
from mev_wan.files.content import first_change
from mev_wan.files.layers import expanded

MAX_METHODS = 12


@dataclass(frozen=True)
class Method:
    name: str
    results: Sequence[VideoResult]
    more_scores: Mapping[Path, Mapping[str, float]] = field(default_factory=dict)  # by video; each from 0 to 1
    quality_settings: Mapping[str, object] = field(default_factory=dict)

    def scores(self, result: VideoResult) -> dict[str, float]:
        """The judge's four scores, unless its call failed, and then any others."""
        judged = result.scores
        return {**(judged._asdict() if judged else {}), **self.more_scores.get(result.video, {})}


def named_sources(words: Sequence[str]) -> dict[str, Path]:
    """Each word is `NAME=PATH` or a path. A path is named by its last part, or in full if two end alike."""
    if len(words) > MAX_METHODS:
        raise InputError(f"at most {MAX_METHODS} can be compared, not {len(words)}")
    sources: dict[str, Path] = {}
    ends = [Path(word).resolve().name for word in words]
    for word, end in zip(words, ends, strict=True):
        name, separator, path = word.partition("=")
        if not separator or Path(word).exists():
            name, path = end if ends.count(end) == 1 else word, word
        if not (name := printable(name).strip()) or not path:
            raise InputError(f"{word}: write it as NAME=PATH")
        if name in sources:
            raise InputError(f"the name {name} is given twice; name each, as in NAME=PATH")
        sources[name] = expanded(path)  # a shell leaves the ~ in name=~/runs alone
    return sources


def read_methods(sources: Mapping[str, Path], prompts: Iterable[Prompt] = ()) -> list[Method]:
    """The official evaluator saves no captions. They come from `prompts`, or from another method's results."""
    results = {name: read_results(source) for name, source in sources.items()}
    known = {r.prompt_key: (r.prompt, r.events) for found in results.values() for r in found if r.has_captions}
    known |= {prompt.record.key: (prompt.record.global_caption, prompt.targets) for prompt in prompts}

    def completed(result: VideoResult) -> VideoResult:
        if result.has_captions or result.prompt_key not in known:
            return result
        prompt, events = known[result.prompt_key]
        if not result.events:
            return replace(result, prompt=prompt, events=events)
        if len(events) != len(result.events):
            counts = f"{len(result.events)} events, but its record has {len(events)}"
            raise InputError(f"{result.video_path}: was judged on {counts}")
        pairs = zip(events, result.events, strict=True)  # keep the spans that the judge was given
        return replace(result, prompt=prompt, events=tuple(replace(e, start=j.start, end=j.end) for e, j in pairs))

    return [
        Method(name, list(map(completed, found)), *saved_scores(sources[name], [result.video for result in found]))
        for name, found in results.items()
    ]


def check_comparable(methods: Sequence[Method]) -> None:
    """Refuse scores that are not of the videos as they are now, or that answer different questions."""
    firsts: dict[str, list[tuple[str, Asked]]] = defaultdict(list)
    for method in methods:
        check_judged_videos(method.results)
        for result in (result for result in method.results if result.judgement):
            check_sidecar(result.video, asked := result.asked)
            for name, other in firsts[result.prompt_key]:
                if cause := other.difference(asked):
                    raise InputError(
                        f"{name} and {method.name} were judged on different prompts for {result.prompt_key}: {cause}. "
                        "Use the same records and shares for every method"
                    )
            if all(other != asked for _, other in firsts[result.prompt_key]):
                firsts[result.prompt_key].append((method.name, asked))
    for first, second in pairwise(method for method in methods if method.quality_settings):
        if what := first_change(first.quality_settings, second.quality_settings):
            raise InputError(
                f"the quality scores of {first.name} and {second.name} were measured with another {what} "
                f"({first.quality_settings.get(what)} against {second.quality_settings.get(what)}); "
                f"run `mev-wan quality` on both with the same {what}"
            )
