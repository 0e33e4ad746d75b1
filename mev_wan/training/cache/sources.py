"""Finding what `prepare` is given by name: the model, and a dataset's annotations and videos."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

from mev_wan.data.annotations.read import RELEASE_FILES
from mev_wan.data.video.media import VIDEO_SUFFIXES
from mev_wan.errors import InputError, first_line
from mev_wan.models.folder import ModelFolder
from mev_wan.models.sampling import is_image_model, is_vace

_FILE_SUFFIXES = {".csv", ".json", ".jsonl", ".llc", ".parquet", ".tsv", ".txt"}
_TABLES = ["annotations/*", "metadata/*"]


def trainable(model: ModelFolder) -> ModelFolder:
    """Refuse the models that read more than noisy latents and text, as a cache holds nothing else."""
    if is_image_model(config := model.config("transformer")) or is_vace(config):
        raise InputError(
            f"model {model.name}: Wan's {'VACE' if is_vace(config) else 'image-to-video'} models cannot be trained "
            "here. Train a text-to-video model or Wan2.2-TI2V-5B, whose adapters learn to take pictures and clips"
        )
    return model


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
    return next(iter(documents or known), path)  # with neither, perhaps a folder of clips


def find_videos(source: str, revision: str | None = None) -> Path:
    """The folder that `source` is or lies in. For a file in a release's subfolder, the release."""
    path = _download(source, revision, [*_TABLES, "videos/*"]) if _is_on_hub(source) else Path(source).absolute()
    root = path.parent if path.is_file() else path
    if path.is_file() and root.name in ("annotations", "metadata") and (root.parent / "videos").is_dir():
        return root.parent
    if not (root / "videos").is_dir() and not any(file.suffix.lower() in VIDEO_SUFFIXES for file in root.rglob("*")):
        raise InputError(f"{source}: there are no videos in {root}; name their folder with `videos`")
    return root


def _is_on_hub(source: str) -> bool:
    path = Path(source)
    named_like_a_repo = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and path.suffix.lower() not in _FILE_SUFFIXES
    return bool(named_like_a_repo) and not path.exists()


def _download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(str(snapshot_download(repo, repo_type="dataset", revision=revision, allow_patterns=patterns)))
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        cause = first_line(error)
        raise InputError(f"dataset {repo}: no such folder, and the Hub did not supply it ({cause})") from None
