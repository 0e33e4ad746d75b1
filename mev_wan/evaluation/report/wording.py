"""What the page and the terminal call the scores."""

from mev_wan.evaluation.protocol.scoring import METRICS
from mev_wan.evaluation.statistics.intervals import Estimate

MEANINGS = {
    "eea": "events that happen",
    "eoa": "pairs in the right order",
    "tga": "events on time",
    "btc": "smooth transitions",
    "right_frames": "that show the right event",
}
BREAKDOWNS = {
    "event_count": "Number of events",
    "duration": "Annotated duration",
    "attribute": "Attribute of any event",
    "event_share": "An event's share of its video",
}


def label(score: str) -> str:
    return score.upper() if score in METRICS else score.replace("_", " ").capitalize()


def in_words(estimate: Estimate, sign: str = "") -> str:
    if estimate.value is None:
        return "–"
    interval = "" if estimate.low is None else f" [{estimate.low:{sign}z.3f}, {estimate.high:{sign}z.3f}]"
    return f"{estimate.value:{sign}z.3f}{interval}"
