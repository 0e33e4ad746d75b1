"""Checks on text that need only the tokenizer's own file."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from mev_wan.errors import InputError

SMALL_VOCABULARY = 256


def known_words(tokenizer: Tokenizer | None) -> list[str] | None:
    """The words of a model that knows only a few, as nano does. None for any other."""
    if tokenizer is None or tokenizer.get_vocab_size() > SMALL_VOCABULARY:
        return None
    special = {added.content for added in tokenizer.get_added_tokens_decoder().values()}
    return sorted(tokenizer.get_vocab().keys() - special)


def check_vocabulary(tokenizer: Tokenizer | None, texts: Iterable[str]) -> None:
    """A model that knows only a few words would make nonsense of any other."""
    if tokenizer is None or (words := known_words(tokenizer)) is None:
        return
    unknown = getattr(tokenizer.model, "unk_token", None)
    for text in texts:
        encoding = tokenizer.encode(text)
        for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True):
            if token == unknown:
                known = " ".join(words)
                raise InputError(f"this model does not know {text[start:end]!r} (in {text!r}). Its words are: {known}")
