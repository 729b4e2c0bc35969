"""--train-tokens: the rows of the embedding and the head that a LoRA run trains (PEFT's trainable tokens)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from headrace.checkpoint.read.source import Source
from headrace.data import Rows
from headrace.data.tokenize.documents import special_tokens
from headrace.errors import UserError
from headrace.model.spec import Spec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

AUTO = ("auto",)
NONE = ("none",)


def _tokenizer(source: Source) -> "PreTrainedTokenizerBase | None":
    """The model's tokenizer, or None if it has none. Data that is token ids needs none."""
    try:
        return source.tokenizer
    except UserError:
        return None


def _is_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 20


def _named(words: Iterable[str], source: Source, vocab_size: int) -> list[int]:
    tokenizer = _tokenizer(source)
    vocabulary = tokenizer.get_vocab() if tokenizer else {}
    tokens = {word: int(word) if _is_id(word) else vocabulary.get(word, vocab_size) for word in words}
    unknown = [word for word, token in tokens.items() if token >= vocab_size]
    if unknown:
        spelling = "a token as the tokenizer's vocabulary spells it, or " if tokenizer else ""
        raise UserError(
            f"--train-tokens names {unknown[0]!r}, which is no token of the model. "
            f"Give {spelling}an id below {vocab_size}."
        )
    return sorted(set(tokens.values()))


def _spelled(tokens: Iterable[int], source: Source) -> tuple[str, ...]:
    """The tokens as the option takes them: an added token by its text, which says more than its id."""
    tokenizer = _tokenizer(source)
    added = {number: token.content for number, token in tokenizer.added_tokens_decoder.items()} if tokenizer else {}
    texts = {number: text for number, text in added.items() if not _is_id(text) and (text,) not in (AUTO, NONE)}
    return tuple(texts.get(token, str(token)) for token in tokens) or NONE


def _used(rows: Rows, source: Source, vocab_size: int) -> list[int]:
    tokenizer = _tokenizer(source)
    return rows.tokens_among(sorted(special_tokens(tokenizer)), vocab_size) if tokenizer else []


def with_token_rows(
    train_tokens: tuple[str, ...], spec: Spec, source: Source, rows: Rows | None
) -> tuple[tuple[str, ...], Spec]:
    """--train-tokens of a LoRA run spelled out, and the spec that trains them. `auto` needs the data's `rows`."""
    asked = train_tokens or AUTO
    if asked == NONE:
        return train_tokens, spec
    if asked != AUTO:
        tokens = _named(asked, source, spec.vocab_size)
    elif rows is not None:
        tokens = _used(rows, source, spec.vocab_size)
    else:
        return train_tokens, spec
    in_head = [] if spec.head.tied or spec.tuning.unties else tokens
    tuning = replace(
        spec.tuning,
        embedding_tokens=tuple(dict.fromkeys([*spec.tuning.embedding_tokens, *tokens])),
        head_tokens=tuple(dict.fromkeys([*spec.tuning.head_tokens, *in_head])),
    )
    return _spelled(tokens, source), replace(spec, tuning=tuning)
