"""Loading an image-text model, and turning frames and a prompt into its inputs, for training and answering alike."""

import json
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer, ProcessorMixin
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from mev_wan.errors import InputError, first_line
from mev_wan.vlm.frames import Frames


class Chat:
    """Frames go in as images, each after its timestamp, which every image-text model accepts."""

    def __init__(self, folder: Path, max_side: int) -> None:
        self._processor, self._max_side = _image_processor(folder), max_side
        self.tokenizer = self._processor.tokenizer

    def inputs(self, frames: Frames, prompt: str) -> dict[str, Any]:
        """A batch of one, up to where the answer begins."""
        content: list[dict[str, Any]] = []
        for label, picture in frames.labelled(self._max_side):
            text = f"\n{label}" if content else label
            content += [{"type": "text", "text": text}, {"type": "image", "image": picture}]
        content.append({"type": "text", "text": f"\n\n{prompt}"})
        return ProcessorMixin.apply_chat_template(  # SmolVLM's override reads the video processor
            self._processor,
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            sanitize_control_tokens=True,  # a caption that spells `<image>` stays text
        ).data

    def answer_tokens(self, value: BaseModel) -> list[int]:
        """`value` as the constrained decoder spells it, with the token that ends a turn."""
        text = json.dumps(value.model_dump(mode="json", by_alias=True), ensure_ascii=False)
        tokens = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*tokens, self.tokenizer.eos_token_id]


def _image_processor(folder: Path) -> Any:
    """The model's processor from transformers, without its video half, which would need torchvision."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in PROCESSOR_MAPPING:
        raise InputError(f"a {config.model_type} model does not take images with text")
    original = PROCESSOR_MAPPING[type(config)]

    class ImagesOnly(original):  # type: ignore[misc,valid-type]
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
            return argument and super().check_argument_for_proper_class(argument_name, argument)

    images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    if getattr(images, "do_image_splitting", False):  # SmolVLM would enlarge each frame and cut it into 17 tiles
        images.do_image_splitting = images.do_resize = False
    parts = {"image_processor": images, "tokenizer": AutoTokenizer.from_pretrained(folder, trust_remote_code=False)}
    settings, _ = original.get_processor_dict(folder)
    processor = ImagesOnly.from_dict(settings, **{name: parts.get(name) for name in original.get_attributes()})
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if not processor.chat_template:
        raise InputError("it has no chat template; use the model's instruction-tuned version")
    return processor


def load(folder: Path, max_side: int, dtype: torch.dtype) -> tuple[Any, Chat]:
    """Reads only safetensors, and runs no code from the folder."""
    try:
        chat = Chat(folder, max_side)
        network, report = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers raises a dozen kinds for a wrong or damaged folder
        raise InputError(f"{folder}: cannot be loaded as a vision-language model: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder}: its weights lack {len(missing)} tensors, such as {missing[0]}")
    return network, chat


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it; emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32
