"""Every host and its stock pipelines at a tiny width, on random weights, with their real strides."""

import string

import diffusers
import torch
from PIL import Image
from transformers import CLIPTextConfig, CLIPTextModel, LlamaConfig, LlamaModel, T5Config, T5EncoderModel, T5Tokenizer

from mev_wan.models.hosts.descriptions import host_of
from tests.fixtures import TEXT_DIM

TEXT_LENGTH = 12
FRAMES = 6

_WAN = {"ffn_dim": 48, "freq_dim": 16, "text_dim": TEXT_DIM}
_IMAGE = {"image_dim": 8, "added_kv_proj_dim": 32}
_LTX = {"cross_attention_dim": 32, "caption_channels": TEXT_DIM}
_AUDIO = {"audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
_AUDIO |= {"audio_attention_head_dim": 4, "audio_cross_attention_dim": 8}
_COGVIDEOX = {"text_embed_dim": TEXT_DIM, "time_embed_dim": 8, "max_text_seq_length": TEXT_LENGTH}
_COGVIDEOX |= {"sample_height": 4, "sample_width": 4, "sample_frames": 9}
# The padding mask's channel would need torchvision.
_COSMOS = {"text_embed_dim": TEXT_DIM, "adaln_lora_dim": 4, "max_size": (8, 8, 8), "concat_padding_mask": False}
_HUNYUAN = {"num_single_layers": 1, "num_refiner_layers": 1, "rope_axes_dim": (4, 6, 6), "pooled_projection_dim": 8}
CROSS = {
    "wan": ("Wan", _WAN),
    "wan-image": ("Wan", _WAN | _IMAGE),
    "vace": ("WanVACE", _WAN | {"vace_layers": [0], "vace_in_channels": 72}),
    "skyreels": ("SkyReelsV2", _WAN),
    "ltx": ("LTXVideo", _LTX),
    "ltx2": ("LTX2Video", _LTX | _AUDIO | {"gated_attn": True, "cross_attn_mod": True, "audio_cross_attn_mod": True}),
    "sana": ("SanaVideo", _LTX | {"num_cross_attention_heads": 4, "cross_attention_head_dim": 8}),
    "cosmos": ("Cosmos", _COSMOS),
}
JOINT = {
    "cogvideox": ("CogVideoX", _COGVIDEOX),
    "cogvideox-1.5": (
        "CogVideoX",
        _COGVIDEOX | {"patch_size_t": 2, "patch_bias": False, "use_rotary_positional_embeddings": True},
    ),
    "hunyuan": ("HunyuanVideo", _HUNYUAN | {"text_embed_dim": TEXT_DIM}),
    "mochi": ("Mochi", {"pooled_projection_dim": 12, "text_embed_dim": TEXT_DIM, "time_embed_dim": 8}),
}
KINDS = CROSS | JOINT


def stock_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    name, own = KINDS[kind]
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    model = getattr(diffusers, f"{name}Transformer3DModel")(**sizes | own | changes)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:  # ones and zeros would hide a norm that is skipped or mixed up
                weight += 0.2 * torch.randn_like(weight)
    return model.eval()


def denoise(model, **more):
    """[B, F, values] for two fixed videos of six latent frames. One text is padded on each side."""
    random, config, host = torch.Generator().manual_seed(1), model.config, host_of(model)

    def draw(*shape):
        return torch.randn(shape, generator=random).to(next(model.proj_out.parameters()).dtype)

    length = 512 if config.get("image_dim") else TEXT_LENGTH
    latents, text = draw(2, 4, FRAMES, 4, 4), draw(2, length, TEXT_DIM)
    mask = torch.stack([torch.arange(length) < 5, torch.arange(length) >= 3])
    arguments = host.call_arguments(model, latents, torch.tensor([900.0, 50.0]), text, mask)
    if config.get("image_dim"):
        arguments["encoder_hidden_states_image"] = draw(2, 3, 8)
    if config.get("rope_axes_dim"):
        arguments["pooled_projections"] = draw(2, 8)
    return host.as_latents(model, model(**arguments | more)[0], latents).transpose(1, 2).flatten(2)


def text_parts(decoder=False):
    words = ["▁", *string.ascii_lowercase, "▁the", "▁ball", "▁moves"]
    vocabulary = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((word, -1.0) for word in words)]
    tokenizer = T5Tokenizer(vocab=vocabulary, extra_ids=0)
    if decoder:
        tokenizer.chat_template = "{{ messages[-1].content[0].text }}"
        sizes = {"intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
        encoder = LlamaModel(LlamaConfig(vocab_size=len(tokenizer), hidden_size=TEXT_DIM, **sizes))
    else:
        sizes = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        encoder = T5EncoderModel(T5Config(vocab_size=len(tokenizer), d_model=TEXT_DIM, **sizes))
    return {"tokenizer": tokenizer, "text_encoder": encoder.eval()}


class SafetyChecker(diffusers.ModelMixin):
    """In the place of Cosmos's own, which is a download."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Linear(1, 1)

    def check_text_safety(self, text):
        return "bad" not in text


PICTURE = Image.radial_gradient("L").resize((32, 32)).convert("RGB")
SANA = {"use_resolution_binning": False, "complex_human_instruction": ["do"]}
TEMPLATE = {"template": "{}", "crop_start": 0}
_PROJECTED = {"use_crossattn_projection": True, "crossattn_proj_in_channels": 3 * TEXT_DIM}
_PROJECTED |= {"encoder_hidden_states_channels": TEXT_DIM}
_GIVEN = {"image": PICTURE}
# For each pipeline: its class, its transformer's kind and changes, and the options that it needs.
PIPELINES = {
    "wan": ("Wan", "wan", {}, {}),
    "wan-image": ("WanImageToVideo", "wan-image", {"in_channels": 12}, _GIVEN | {"max_sequence_length": 512}),
    "wan-video": ("WanVideoToVideo", "wan", {}, {"video": [PICTURE] * 17, "strength": 1}),
    "vace": ("WanVACE", "vace", {}, {"video": [PICTURE] * 17, "mask": [PICTURE] * 17, "reference_images": [PICTURE]}),
    "skyreels": ("SkyReelsV2", "skyreels", {}, {}),
    "skyreels-image": ("SkyReelsV2ImageToVideo", "skyreels", _IMAGE | {"in_channels": 12}, _GIVEN),
    "ltx": ("LTX", "ltx", {}, {}),
    "ltx-image": ("LTXImageToVideo", "ltx", {}, _GIVEN),
    "ltx-condition": ("LTXCondition", "ltx", {}, _GIVEN | {"frame_index": 8, "width": 64}),
    "ltx2": ("LTX2", "ltx2", {}, {"spatio_temporal_guidance_blocks": [0]}),
    "ltx2-image": ("LTX2ImageToVideo", "ltx2", {}, _GIVEN | {"spatio_temporal_guidance_blocks": [0]}),
    "sana": ("SanaVideo", "sana", {}, SANA),
    "sana-image": ("SanaImageToVideo", "sana", {}, _GIVEN | SANA),
    "cosmos": ("CosmosTextToWorld", "cosmos", {}, {}),
    "cosmos-video": ("CosmosVideoToWorld", "cosmos", {"in_channels": 5}, {"video": [PICTURE] * 9}),
    "cosmos2": ("Cosmos2VideoToWorld", "cosmos", {"in_channels": 5}, _GIVEN),
    "cosmos2.5": ("Cosmos2_5_PredictBase", "cosmos", _PROJECTED | {"in_channels": 5}, {}),
    "cogvideox": ("CogVideoX", "cogvideox", {}, {}),
    "cogvideox-control": ("CogVideoXFunControl", "cogvideox", {"in_channels": 8}, {"control_video": [PICTURE] * 17}),
    "cogvideox-1.5": ("CogVideoX", "cogvideox-1.5", {}, {}),
    "cogvideox-image": ("CogVideoXImageToVideo", "cogvideox", {"in_channels": 8}, _GIVEN),
    "cogvideox-video": ("CogVideoXVideoToVideo", "cogvideox", {}, {"video": [PICTURE] * 17, "strength": 1}),
    "hunyuan": ("HunyuanVideo", "hunyuan", {}, {"true_cfg_scale": 2, "prompt_template": TEMPLATE}),
    "mochi": ("Mochi", "mochi", {}, {"num_frames": 13}),
}


def stock_pipeline(name, kind_of_pipeline=None):
    prefix, kind, changes, _ = PIPELINES[name]
    parts = {
        "transformer": stock_model(kind, **changes),
        **text_parts(decoder=kind in ("ltx2", "hunyuan") or name == "cosmos2.5"),
    }
    parts |= {"vae": _vae(name, kind), "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    if parts["transformer"].config.get("image_dim"):
        parts |= _image_parts()
    if kind in ("sana", "wan", "wan-image", "vace", "skyreels") or name == "cosmos2.5":
        parts["scheduler"] = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    if kind.startswith("cogvideox"):
        parts["scheduler"] = diffusers.CogVideoXDDIMScheduler()
    if kind == "cosmos":
        parts["safety_checker"] = SafetyChecker()
    if name in ("cosmos", "cosmos-video"):
        parts["scheduler"] = diffusers.EDMEulerScheduler()
    if name == "cosmos2":
        parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    if kind == "hunyuan":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        clip = CLIPTextModel(CLIPTextConfig(vocab_size=64, bos_token_id=0, eos_token_id=1, **sizes))
        parts |= {"text_encoder_2": clip.eval(), "tokenizer_2": parts["tokenizer"]}
    if kind == "ltx2":
        sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 1, "num_learnable_registers": 4}
        sizes = {f"{stream}_connector_{key}": value for stream in ("video", "audio") for key, value in sizes.items()}
        parts["connectors"] = diffusers.LTX2TextConnectors(TEXT_DIM, text_proj_in_factor=4, **sizes)
        sound = diffusers.AutoencoderKLLTX2Audio(4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8)
        parts |= {"audio_vae": sound, "vocoder": None}
    pipe = getattr(diffusers, kind_of_pipeline or f"{prefix}Pipeline")(**parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _vae(name, kind):
    if kind == "ltx":
        widths = {"block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}
        depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
        return diffusers.AutoencoderKLLTXVideo(latent_channels=4, **widths, **depths)
    if kind == "ltx2":
        widths = {"block_out_channels": (8, 16, 32, 64), "decoder_block_out_channels": (8, 16, 32)}
        depths = {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4}
        strides = {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
        return diffusers.AutoencoderKLLTX2Video(latent_channels=4, **widths, **depths, **strides)
    if kind.startswith("cogvideox"):
        sizes = {"block_out_channels": (4,) * 4, "layers_per_block": 1, "norm_num_groups": 2}
        return diffusers.AutoencoderKLCogVideoX(latent_channels=4, **sizes)
    if name == "cosmos-video":
        widths = {"encoder_block_out_channels": (8,) * 4, "decode_block_out_channels": (8,) * 4}
        return diffusers.AutoencoderKLCosmos(latent_channels=4, num_layers=1, latents_mean=None, **widths)
    if name in ("cosmos", "hunyuan", "mochi"):
        return None
    statistics = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, num_res_blocks=1, **statistics)


def _image_parts():
    from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = CLIPVisionModel(CLIPVisionConfig(image_size=8, patch_size=4, **sizes)).eval()
    return {"image_encoder": encoder, "image_processor": CLIPImageProcessorPil(crop_size=8, size=8)}
