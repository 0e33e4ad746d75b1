"""A Wan model in diffusers' layout: finding it, and reading what it says of itself without loading any weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from tokenizers import Tokenizer

from mev_wan.errors import InputError, first_line
from mev_wan.files.content import Sources, hash_model_files, hash_value, hash_weights
from mev_wan.files.stored import open_tensors, read_stored
from mev_wan.models.few_steps import CAUSAL, PIPELINES, Distilled, recognise
from mev_wan.models.samplers import shift_key
from mev_wan.models.sampling import FILENAME, SamplingFile
from mev_wan.models.settings import ModelInfo
from mev_wan.models.wan.checkpoint_keys import sparse_kind, stored_keys

NANO = Path(__file__).parent / "nano"
ENCODERS = ("vae", "text_encoder", "tokenizer")
EXPERTS = ("transformer", "transformer_2")  # Wan2.2's A14B has one for high noise, then one for low
COMPONENTS = (*ENCODERS, *EXPERTS, "image_encoder", "image_processor")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


@dataclass(frozen=True)
class ModelFolder:
    name: str  # "nano", a Hub repo, or an absolute path
    path: Path
    hub_options: dict[str, Any] | None = None  # None for a local model
    files: Mapping[str, Path] = field(default_factory=dict)  # checkpoints in one file, by the component they replace
    fetched: set[str] = field(default_factory=set, compare=False)  # each request to the Hub would delay the start

    @classmethod
    def find(cls, name: str | Path, **hub_options: Any) -> "ModelFolder":
        """`name` is "nano", "nano-turbo", a folder or a Hub repo, of which only the JSON files are fetched here."""
        if name in ("nano", "nano-turbo"):
            folder = cls(str(name), NANO)
        elif (path := Path(name).expanduser()).is_dir():
            folder = cls(str(path.resolve()), path.resolve())
        else:
            patterns = ["*index.json", "sampling.json", "*config.json"]
            folder = cls(str(name), download("model", str(name), patterns, hub_options), hub_options)
        if not (folder.path / "model_index.json").is_file():
            raise InputError(
                f"model {name}: no model_index.json, so it is not a diffusers pipeline "
                "(on the Hub, Wan's are the repos that end in -Diffusers)"
            )
        kind = folder.config("transformer").get("_class_name", "")
        if "Causal" in kind + folder.config("").get("_class_name", ""):
            raise InputError(f"model {name}: {CAUSAL}")
        if not kind.endswith(("WanTransformer3DModel", "WanVACETransformer3DModel")):
            raise InputError(f"model {name}: its transformer is a {kind}, not a WanTransformer3DModel")
        return folder

    def with_files(self, **files: str | Path | None) -> "ModelFolder":
        """With checkpoints in one file in the place of its `transformer` or its `transformer_2`."""
        found = {part: Path(file).expanduser().absolute() for part, file in files.items() if file is not None}
        for part, file in found.items():
            if part == "transformer_2" and self.config("").get("boundary_ratio") is None:
                raise InputError(f"`transformer_2` is for Wan2.2's second expert, and {self.name} has one transformer")
            check_transformer_file(file)
        return replace(self, files=found)

    def fetch(self, components: Sequence[str] = COMPONENTS) -> Path:
        """The folder, with these components' files fetched and checked. Pickled weights are never fetched."""
        components = [part for part in components if part not in self.files]
        if self.hub_options is not None and (new := {*components} - self.fetched):
            kinds = ("json", "safetensors", "model")  # the last is a SentencePiece vocabulary
            download("model", self.name, [f"{part}/*.{kind}" for part in new for kind in kinds], self.hub_options)
            self.fetched.update(new)
        tokenizer = self.path / "tokenizer"
        # Given no vocabulary, transformers makes an empty one, which reads every word as unknown.
        if "tokenizer" in components and not [*tokenizer.glob("tokenizer.json"), *tokenizer.glob("*.model")]:
            raise InputError(f"{tokenizer}: no tokenizer.json")
        for part in components:
            weights = sorted((self.path / part).glob("*.safetensors"))
            if (self.path / part / "config.json").exists() and part != "tokenizer" and not weights:
                raise InputError(f"{self.path / part}: no .safetensors weights")
            for file in weights:
                with open_tensors(file, "numpy"):
                    pass
        return self.path

    def config(self, component: str) -> dict[str, Any]:
        """A component's config, or with "" the pipeline's own."""
        name = {"": "model_index.json", "scheduler": "scheduler_config.json"}.get(component, "config.json")
        path = self.path / component / name
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: cannot be read ({error})") from None

    @cached_property
    def info(self) -> ModelInfo:
        scheduler, file = self.config("scheduler"), self.path / FILENAME
        shift = scheduler.get(shift_key(scheduler.get("_class_name", "")), 1.0)
        stored = read_stored(file, SamplingFile) if file.exists() else None
        info = ModelInfo.of(self.name, [self.config(part) for part in ("", "transformer", "vae")], shift, stored)
        checkpoints = [self._distilled(part) for part in EXPERTS[: 1 + info.two_experts]]
        return replace(info.within_vocabulary(self._tokenizer()), checkpoints=checkpoints)

    def _distilled(self, part: str) -> Distilled | None:
        if self.name == "nano-turbo":
            return recognise(self.name)
        if part not in self.files and (self.path / FILENAME).exists():
            return None
        found = recognise(source := self.files.get(part, self.name))
        if found and found.published:
            if found.schedule == "self-forcing":  # only its LoRA is run bidirectionally
                raise InputError(f"{source}: {CAUSAL}")
        elif part not in self.files and (schedule := PIPELINES.get(self.config("").get("_class_name", ""))):
            return Distilled(self.name, schedule)
        return found

    def sparse_attention(self) -> str | None:
        """The kind that it was trained with. Only the weights' names tell, so a distilled repo's are fetched."""
        if self.info.is_distilled:
            self.fetch(EXPERTS)
        paths = [self.files.get(part, self.path / part) for part in EXPERTS]
        return next(filter(None, (sparse_kind(stored_keys(path), path) for path in paths if path.exists())), None)

    @property
    def merged_lora(self) -> Path | None:
        """nano-turbo is nano with this LoRA merged into it."""
        return NANO / "turbo.safetensors" if self.name == "nano-turbo" else None

    @property
    def adapter(self) -> Path | None:
        """The adapter that ships in the model's folder, as nano's does."""
        return path if (path := self.path / "adapter").is_dir() else None

    def small_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, if it is small enough to have words that it does not know."""
        self.fetch(["tokenizer"])
        return self._tokenizer()

    def _tokenizer(self) -> Tokenizer | None:
        path = self.path / "tokenizer" / "tokenizer.json"
        try:
            return Tokenizer.from_file(str(path)) if path.is_file() and path.stat().st_size < 1 << 16 else None
        except Exception as error:  # the only class that tokenizers raises
            raise InputError(f"{path}: cannot be read ({error})") from None

    @cached_property
    def sources(self) -> Sources:
        """Hashes that change whenever the weights do. A Hub repo's is its commit, which needs no download."""
        own = self.fingerprint(*COMPONENTS, "scheduler") if self.hub_options is None else f"commit {self.path.name}"
        own = own if self.merged_lora is None else hash_value([own, hash_weights(self.merged_lora)])
        return {"model": own} | {part: hash_weights(file) for part, file in self.files.items()}

    def fingerprint(self, *components: str) -> str:
        root = self.fetch(components)
        files = [file for part in components for file in (root / part).glob("*") if file.is_file()]
        return hash_model_files(root, files)


def check_transformer_file(path: Path) -> None:
    """Refuse, by its header, a file that is no transformer."""
    if not (path.is_file() and path.suffix in (".safetensors", ".gguf")):
        raise InputError(f"{path}: a transformer must be a .safetensors or .gguf file that exists")
    if any(".lora_" in name for name in stored_keys(path)):
        raise InputError(f"{path}: it is a LoRA, and not a whole transformer")


def download(kind: str, repo: str, patterns: list[str], hub_options: dict[str, Any]) -> Path:
    try:
        return Path(str(snapshot_download(repo, allow_patterns=patterns, **hub_options)))
    except HFValidationError:
        raise InputError(f"{kind} {repo}: no such folder, and not the name of a Hub repo") from None
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise InputError(
            f"{kind} {repo}: no such folder, and the Hub did not supply it ({first_line(error)})"
        ) from None
