"""The audit: apply the answers on the sheet, then list the pairs that still link two splits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader
from scipy.cluster.hierarchy import DisjointSet

from mev_wan.annotation.audit.review import PairSheet, save_picture
from mev_wan.annotation.audit.search import Pair, find_pairs, video_features
from mev_wan.annotation.marks import spans_of
from mev_wan.annotation.stage import Stage, list_failures, unpack
from mev_wan.data import Footage, Skipped, Splits, Take
from mev_wan.data.splits import content_of, join_copies
from mev_wan.errors import InputError
from mev_wan.evaluation.features import FrameEncoder
from mev_wan.files.atomic import write_text
from mev_wan.files.stored import read_stored
from mev_wan.progress import track

SHEET, PAGE = "pairs.csv", "pairs.html"


def audit(
    takes: Sequence[Take], footage: Footage, manifest: Path, out: Path, encoder: FrameEncoder, threshold: float
) -> list[str]:
    if not 0 < threshold <= 1:
        raise InputError(f"the threshold is a cosine above 0 and up to 1, not {threshold}")
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, but the output is a folder")
    splits = read_stored(manifest, Splits)
    PairSheet(out / SHEET, splits)  # a mistake on the sheet is reported before the slow work
    stage = Stage(out / PAGE, "features", {"encoder": encoder.version, "size": encoder.size})
    stage.check(out / PAGE)
    ids = {take.id: take.id for take in takes} | splits.ids_of(content_of(takes, {}))
    members = {ids[take.id]: take for take in takes if ids[take.id] in splits}
    if not members:
        raise InputError(f"{manifest}: has none of these takes; run `mev-wan dataset split` on them first")

    def key(take: Take) -> object:
        return stage.file_key(*footage.media(take)), footage.is_whole(take) or spans_of(take)

    encoder.load()
    if not (results := stage.run(members, lambda take: video_features(footage, take, encoder), key)):
        return []
    features = {id: unpack(found.pop("vectors")) for id, found in results.done.items() if found["times"]}
    absent = [Skipped(take.id, f"is not in {manifest}") for take in takes if ids[take.id] not in splits]
    blank = [Skipped(id, "every frame is blank, or nearly") for id in results.done if id not in features]
    unseen = [Skipped(id, "is in the split, but not in the annotations") for id in splits.videos if id not in members]
    list_failures([*results.failed, *blank, *absent, *unseen], len(features))

    answers = PairSheet(out / SHEET, read_stored(manifest, Splits)).answers
    confirmed = [pair for pair, same in answers.items() if same]
    splits, moved = join_copies(manifest, confirmed, [pair for pair, same in answers.items() if not same])
    found = find_pairs(features, threshold, answers.keys())
    pairs = crossing_pairs(found, splits, confirmed)
    numbers = PairSheet(out / SHEET, splits).update(pairs, splits)  # read afresh: it may have been saved meanwhile

    def side(id: str, frame: int) -> dict[str, object]:
        time = results.done[id]["times"][frame]
        picture = save_picture(out, footage, members[id], time, key(members[id]))
        return {"video": id, "split": splits.of(id), "time": time, "picture": picture}

    sides = [list(map(side, (pair.first, pair.second), pair.frames)) for pair in track(pairs, "Drawing pairs", delay=2)]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True).get_template("page.html")
    stage.write(out / PAGE, write_text, template.render(rows=list(zip(numbers, pairs, sides, strict=True))))

    lines = [f"Moved {id} from {before} to {splits.of(id)}" for id, before in moved.items()]
    lines.append(f"Compared {sum(map(len, features.values())):,} frames of {len(features):,} videos")
    lines.append(f"Pairs to review: {len(pairs):,}. Other pairs, within one split: {len(found) - len(pairs):,}")
    advice = f"Look at {out / PAGE}, answer in {out / SHEET}, and run this command again"
    return [*lines, advice] if pairs else lines


def crossing_pairs(pairs: Sequence[Pair], splits: Splits, confirmed: Iterable[tuple[str, str]] = ()) -> list[Pair]:
    """The pairs that link two splits, directly or through other pairs: moving one end alone would open a new leak."""
    linked = DisjointSet(splits.videos)
    for first, second, *_ in (*pairs, *confirmed):
        linked.merge(first, second)
    sides = defaultdict(set)
    for id, split in splits.videos.items():
        sides[linked[id]].add(split)
    return [pair for pair in pairs if len(sides[linked[pair.first]]) > 1]
