"""A Wan model in diffusers' layout: finding it, and reading what it says of itself without loading any weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from tokenizers import Tokenizer

from mev_wan.errors import InputError
from mev_wan.files.content import hash_file, hash_model_files, hash_value
from mev_wan.files.stored import open_tensors, read_stored
from mev_wan.models.few_steps import CAUSAL, recognise
from mev_wan.models.sampling import FILENAME, Sampling, SamplingFile, VideoGrid, makers_advice, shift_of
from mev_wan.models.vocabulary import readable_advice

NANO = Path(__file__).parent / "nano"
ENCODERS = ("vae", "text_encoder", "tokenizer")
COMPONENTS = (*ENCODERS, "transformer", "transformer_2", "image_encoder", "image_processor")
HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


@dataclass(frozen=True)
class ModelFolder:
    name: str  # "nano", a Hub repo, or an absolute path
    path: Path
    hub_options: dict[str, Any] | None = None  # None for a local model
    transformer_file: Path | None = None  # a checkpoint in one file, in the place of the folder's transformer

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
        if "WanTransformer3DModel" not in kind:
            raise InputError(f"model {name}: its transformer is a {kind}, not a WanTransformer3DModel")
        return folder

    def fetch(self, components: Sequence[str] = COMPONENTS) -> Path:
        """The folder, with these components' files in it and whole. Pickled weights are never fetched."""
        components = [part for part in components if part != "transformer" or self.transformer_file is None]
        if self.hub_options is not None:
            kinds = ("json", "safetensors", "model")  # the last is a SentencePiece vocabulary
            download(
                "model", self.name, [f"{part}/*.{kind}" for part in components for kind in kinds], self.hub_options
            )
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

    @property
    def stored(self) -> SamplingFile:
        if (self.path / FILENAME).exists():
            return read_stored(self.path / FILENAME, SamplingFile)
        is_5b = self.config("").get("expand_timesteps")  # of Wan's published models, only Wan2.2-5B has it
        return SamplingFile(sampling=Sampling(height=704, width=1280, num_frames=121, fps=24) if is_5b else Sampling())

    @property
    def advice(self) -> dict[str, Any]:
        """The makers' settings that `sampling.json` leaves open. One that sets the guidance has its own recipe."""
        chosen = self.stored.sampling.model_fields_set
        if "guidance_scale" in chosen:
            return {}
        advice = makers_advice(self.config(""), self.config("transformer"), self.flow_shift)
        return readable_advice({key: advice[key] for key in advice.keys() - chosen}, self._small_tokenizer())

    @property
    def sampling(self) -> Sampling:
        """For a timeline."""
        return self.stored.sampling.replace(**self.advice).replace(**self.schedule)

    @property
    def schedule(self) -> dict[str, Any]:
        """A distilled model's settings, which hold with any adapter. Empty for other models."""
        if (stored := self.stored.sampling).timesteps is not None:
            return stored.model_dump(include={"sampler", "timesteps", "guidance_scale"})
        if self.transformer_file is not None:
            if (found := recognise(self.transformer_file)) and self.config("").get("boundary_ratio") is not None:
                raise InputError(f"{self.transformer_file}: it would distil only one of two experts; use their LoRAs")
            return found
        if self.name != "nano-turbo" and (self.path / FILENAME).exists():
            return {}
        return recognise(self.name) or recognise("fastwan" * (self.config("").get("_class_name") == "WanDMDPipeline"))

    @property
    def merged_lora(self) -> Path | None:
        """nano-turbo is nano with this LoRA merged into it."""
        return NANO / "turbo.safetensors" if self.name == "nano-turbo" else None

    @property
    def grid(self) -> VideoGrid:
        return VideoGrid.from_configs(self.config("vae"), self.config("transformer"))

    @property
    def flow_shift(self) -> float:
        config = self.config("scheduler")
        return shift_of(config, config.get("_class_name", ""))

    @property
    def adapter(self) -> Path | None:
        """The adapter that ships in the model's folder, as nano's does."""
        return path if (path := self.path / "adapter").is_dir() else None

    def small_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, if it is small enough to have words that it does not know."""
        self.fetch(["tokenizer"])
        return self._small_tokenizer()

    def _small_tokenizer(self) -> Tokenizer | None:
        path = self.path / "tokenizer" / "tokenizer.json"
        try:
            return Tokenizer.from_file(str(path)) if path.is_file() and path.stat().st_size < 1 << 16 else None
        except Exception as error:  # the only class that tokenizers raises
            raise InputError(f"{path}: cannot be read ({error})") from None

    def identity(self) -> str:
        """Changes whenever the weights do. A Hub repo's commit says that before anything large is downloaded."""
        if self.hub_options is not None:
            return f"commit {self.path.name}"
        own = self.fingerprint(*COMPONENTS, "scheduler")
        return own if self.merged_lora is None else hash_value([own, hash_file(self.merged_lora)])

    def fingerprint(self, *components: str) -> str:
        root = self.fetch(components)
        files = [file for part in components for file in (root / part).glob("*") if file.is_file()]
        return hash_model_files(root, files)


def check_transformer_file(path: Path) -> None:
    """Refuse, by its header, a file that is no transformer."""
    if not (path.is_file() and path.suffix in (".safetensors", ".gguf")):
        raise InputError(f"{path}: a transformer must be a .safetensors or .gguf file that exists")
    if path.suffix == ".safetensors":
        with open_tensors(path, "numpy") as file:
            names = file.keys()
        if any(".lora_" in name for name in names):
            raise InputError(f"{path}: it is a LoRA, and not a whole transformer")


def download(kind: str, repo: str, patterns: list[str], hub_options: dict[str, Any]) -> Path:
    try:
        return Path(str(snapshot_download(repo, allow_patterns=patterns, **hub_options)))
    except HFValidationError:
        raise InputError(f"{kind} {repo}: no such folder, and not the name of a Hub repo") from None
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{kind} {repo}: no such folder, and the Hub did not supply it ({cause})") from None
