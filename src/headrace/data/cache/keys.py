"""Names for cached data. Whatever can change a token changes the name, and little else does."""

import datetime
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from headrace.config import Options
from headrace.data.read.files import unreadable
from headrace.data.read.sources import DataSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BLOCK = 1 << 20


def key(*facts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True).encode())


def data_key(sources: Sequence[DataSource], readings: Sequence[Options], vocab_size: int, takes_images: bool) -> str:
    """The key of the records in `sources`, as this code reads them. Names count, because warnings quote them."""
    code = [hash_file(file) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    files = []
    for source in sources:
        try:
            files.append((source.name, source.kind, source.number, hash_file(Path(source.path))))
        except OSError as error:
            raise unreadable(source.name, error) from error
    fields = [(x.text_field, x.prompt_field, x.response_field, x.ignore_fields, x.objective == "dpo") for x in readings]
    settings = json.dumps(readings[0].chat_template_kwargs)
    folders = [source.image_folder for source in sources] if takes_images else None
    return key(code, files, fields, settings, readings[0].skip_invalid, vocab_size, folders)


def tokenizer_key(tokenizer: "PreTrainedTokenizerBase") -> str:
    import tokenizers
    import transformers

    probe = tokenizer("a")["input_ids"]  # It also resets the padding and truncation that a backend remembers.
    if tokenizer.is_fast:
        rules: Any = tokenizer.backend_tokenizer.to_str()
    else:
        settings = {name: repr(value) for name, value in tokenizer.init_kwargs.items()}
        files = [value for value in tokenizer.init_kwargs.values() if isinstance(value, str) and os.path.isfile(value)]
        rules = [tokenizer.get_vocab(), settings, [hash_file(Path(file)) for file in files]]
    special = [tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens), tokenizer.split_special_tokens]
    return key(type(tokenizer).__name__, rules, special, probe, tokenizers.__version__, transformers.__version__)


def template_key(template: str | dict[str, str] | None, date: datetime.date) -> str:
    return key(template, str(date) if "strftime_now" in json.dumps(template) else None)


def hash_content(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def hash_file(path: Path) -> str:
    """A hash of the content. Times and sizes are quicker to compare, but can stay the same when a file changes."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()
