"""A comparison in words: who won, and which values are best."""

from collections.abc import Callable, Sequence
from statistics import fmean

from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.statistics.comparison import Comparison
from mev_wan.evaluation.statistics.intervals import MIN_PROMPTS, Estimate

MEANINGS = {
    "eea": "events that happen",
    "eoa": "pairs in the right order",
    "tga": "events on time",
    "btc": "smooth transitions",
    "right_frames": "that show the right event",
}


def significance(difference: Estimate) -> int:
    """1 or −1 if the interval lies wholly above or below zero, and otherwise 0."""
    return ((difference.low or 0) > 1e-9) - ((difference.high or 0) < -1e-9)


def best_method(comparison: Comparison, column: str) -> str | None:
    """The one with the highest value, if it is significantly above every other."""
    name = max(comparison.methods, key=lambda name: comparison.methods[name].scores[column].value or 0)
    signs = [{pair.method: 1, pair.baseline: -1}.get(name, 0) for pair in comparison.differences]
    leads = [sign * significance(pair.scores[column]) for sign, pair in zip(signs, comparison.differences, strict=True)]
    return name if leads.count(1) == len(comparison.methods) - 1 > 0 else None


def leader(comparison: Comparison) -> str:
    """The method that beats the most others, and among those the one with the highest mean of the four scores."""

    def standing(name: str) -> tuple[int, float]:
        scores = comparison.methods[name].scores
        wins = sum(bool(better) and not worse for better, worse, _ in _margins(comparison, name).values())
        return wins, fmean(scores[metric].value or 0 for metric in METRICS)

    return max(comparison.methods, key=standing)


def verdict(comparison: Comparison, show: Callable[[str], str] = str) -> str:
    """One sentence. A method beats another if it is significantly better on one of the four scores and worse on none.

    `show` formats a method's name, which is the only text here that comes from the user.
    """
    first = leader(comparison)
    own = comparison.methods[first]
    if not own.judged:
        return "The judge gave no answer, so there are no scores."
    if len(comparison.methods) == 1:
        scores = [f"{own.scores[metric].value:.2f} for {MEANINGS[metric]}" for metric in METRICS]
        return f"{show(first)} scores {_listed(scores)}, out of 1."

    margins, groups = _margins(comparison, first), dict[str, list[str]]()
    for name in (name for name in comparison.methods if name != first):
        better, worse, prompts = margins.get(name, ("", "", 0))
        if name not in margins:
            relation, detail = "had another judge than", ""
        elif prompts < MIN_PROMPTS:
            relation, detail = f"shares under {MIN_PROMPTS} judged prompts with", ""
        elif better and worse:
            relation, detail = "has mixed results against", f" ({better}, {worse})"
        elif better or worse:
            relation, detail = "beats" if better else "loses to", f" ({better or worse})"
        else:
            relation, detail = "is not significantly different from", ""
        groups.setdefault(relation, []).append(show(name) + detail)
    if not (beaten := groups.pop("beats", [])):
        return f"No clear winner: {show(first)} {_listed([f'{key} {_listed(of)}' for key, of in groups.items()])}."
    if not groups:
        return f"{show(first)} wins: it beats {_listed(beaten)}."
    return f"{show(first)} beats {_listed(beaten)}, but {_listed([f'{k} {_listed(of)}' for k, of in groups.items()])}."


def _margins(comparison: Comparison, name: str) -> dict[str, tuple[str, str, int]]:
    """Against each method that `name` is paired with: its largest significant lead and deficit, and the prompts."""
    margins = {}
    for pair in comparison.differences:
        if name in (pair.method, pair.baseline):
            other, sign = (pair.baseline, 1) if name == pair.method else (pair.method, -1)
            gaps = sorted((sign * (pair.scores[m].value or 0), m) for m in METRICS if significance(pair.scores[m]))
            texts = [f"{MEANINGS[metric]} {gap:+.2f}".replace("-", "−") for gap, metric in gaps]
            better, worse = texts[-1] if gaps and gaps[-1][0] > 0 else "", texts[0] if gaps and gaps[0][0] < 0 else ""
            margins[other] = better, worse, pair.scores["eea"].prompts
    return margins


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))
