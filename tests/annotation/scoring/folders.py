import string

import torch


def write_joint_folder(folder, family):
    """A tiny SigLIP or CLIP in transformers' own classes and layout. Each letter is a token, and 32 fit."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {token: index for index, token in enumerate(["<pad>", "<unk>", *string.ascii_lowercase, ".", "<end>"])}
    end = vocabulary["<end>"]
    letters = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    letters.post_processor = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", end)])
    inputs = ["input_ids"] if family == "Siglip" else ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", model_input_names=inputs
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": end + 1, "max_position_embeddings": 32, "eos_token_id": end, "bos_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8}
    )
    torch.manual_seed(0)
    getattr(transformers, f"{family}Model")(config).save_pretrained(folder)
    square = {"height": 32, "width": 32}
    getattr(transformers, f"{family}ImageProcessorPil")(size=square, crop_size=square).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
