"""Finding a dataset's annotations and videos from one name: a file, a release's folder or a Hub dataset."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from mev_wan.data.annotations.read import RELEASE_FILES
from mev_wan.errors import InputError

_FILE_SUFFIXES = {".csv", ".json", ".jsonl", ".llc", ".parquet", ".tsv", ".txt"}
_TABLES = ["annotations/*", "metadata/*"]


def find_annotations(source: str, revision: str | None = None) -> Path:
    """Of a Hub dataset this fetches no video, so that a mistake shows before the long download."""
    path = _download(source, revision, _TABLES) if _is_on_hub(source) else Path(source)
    if not path.exists():
        raise InputError(f"{source}: no such file or folder")
    if not path.is_dir():
        return path
    known = [file for name in RELEASE_FILES if (file := path / name).is_file()]
    documents = [file for file in known[:1] if file.suffix == ".json"] or sorted(path.glob("annotations/*.json"))
    if len(documents) > 1:
        raise InputError(f"{source}: the annotations could be {documents[0]} or {documents[1]}; name the file")
    return next(iter(documents or known), path)  # with neither, perhaps a folder of LosslessCut's files


def find_videos(source: str, revision: str | None = None) -> Path:
    """The root of the release that `source` is, or lies in."""
    path = _download(source, revision, [*_TABLES, "videos/*"]) if _is_on_hub(source) else Path(source).absolute()
    root = path.parent.parent if path.is_file() and path.parent.name in ("annotations", "metadata") else path
    if not (root / "videos").is_dir() and not any(root.glob("*.llc")):  # LosslessCut saves beside the video
        raise InputError(f"{source}: name the folder of its videos with --videos")
    return root


def _is_on_hub(source: str) -> bool:
    path = Path(source)
    named_like_a_repo = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() not in _FILE_SUFFIXES
    return bool(named_like_a_repo) and not path.exists()


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(str(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns)))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"dataset {repo}: no such folder, and the Hub did not supply it ({cause})") from None
