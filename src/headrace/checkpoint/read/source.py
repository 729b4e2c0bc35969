"""Finds what `--model` and `--tokenizer` name: a hub id, a folder, or a bare config."""

import glob
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from headrace.base.hub import HUB_ID, HubModel
from headrace.base.images import Vision
from headrace.checkpoint.formats.hf_files import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    INDEX_FILE,
    SINGLE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARIES,
    indexed_files,
    read_json,
    tokenizer_files_in,
)
from headrace.data.images.reader import ImageReader
from headrace.errors import UserError, one_line
from headrace.model.families.quantization import MIXED_PRECISION, quantization_of
from headrace.model.families.registry import FAMILIES

_MODELOPT = "hf_quant_config.json"
_PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")


def _with_modelopt(config: dict[str, Any], described: dict[str, Any]) -> dict[str, Any]:
    """The config, with what only ModelOpt's own file says: that it is quantised, or the format of each layer."""
    stated = quantization_of(config) or {}
    mixed = isinstance(stated, dict) and stated.get("quant_algo") == MIXED_PRECISION
    if stated and not (mixed and "quantized_layers" not in stated):
        return config
    settings = described.get("quantization", described)
    settings = settings if isinstance(settings, dict) else {}
    return config | {"quantization_config": {"quant_method": "modelopt", **settings, **stated}}


def resolve_repo(name: str, revision: str | None = None) -> Path | HubModel:
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        _refuse_revision(name, revision)
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Give the folder that holds it.")
    if not HUB_ID.fullmatch(name) or name.endswith(".json"):
        raise UserError(f"{name} does not exist. Give a folder, a config.json, or a hub id like `owner/name`.")
    return HubModel(name, revision, f"{name} is no local folder")


def _refuse_revision(name: str, revision: str | None) -> None:
    if revision is not None:
        raise UserError(f"--revision chooses a commit on the hub, and {name} is local. Leave it out, or give a hub id.")


def _folder(place: Path | HubModel, files: tuple[str, ...]) -> Path:
    """A local folder as it is, or the hub's cached copy of `files`."""
    return place if isinstance(place, Path) else place.fetch(files)


def weight_folder(place: Path | HubModel) -> Path:
    """The folder with the weights.

    From the hub, it fetches the files that the index names, whatever they are called.
    """
    if isinstance(place, Path):
        return place
    folder = place.fetch((SINGLE_FILE, INDEX_FILE))
    if (folder / SINGLE_FILE).is_file():
        return folder
    if not (folder / INDEX_FILE).is_file():
        raise place.undelivered(f"{SINGLE_FILE} or its index")
    names = indexed_files(folder)
    place.fetch([glob.escape(name) for name in names])
    missing = [name for name in names if not (folder / name).is_file()]
    if missing:
        raise place.undelivered(missing[0])
    return folder


def _loses_bytes(described: dict[str, Any], loaded: dict[str, Any]) -> bool:
    on_disk, in_memory = ('"ByteLevel"' in json.dumps(rules.get("pre_tokenizer")) for rules in (described, loaded))
    return on_disk and not in_memory


def _names_code(folder: Path) -> bool:
    settings = folder / TOKENIZER_CONFIG
    return bool(settings.is_file() and read_json(settings).get("auto_map"))


def _load_tokenizer(name: str, folder: Path) -> PreTrainedTokenizerBase:
    described = folder / "tokenizer.json"
    names_code = _names_code(folder)
    try:
        if not (described.exists() and names_code):
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # DeepSeek's files name a class that would replace their byte-level rules, and so drop every space.
            backend = described.exists() and getattr(tokenizer, "backend_tokenizer", None)
            if not (backend and _loses_bytes(read_json(described), json.loads(backend.to_str()))):
                return tokenizer
        return PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise UserError(
            f"Cannot load the tokenizer of {name}. Give another --tokenizer. ({one_line(error)})"
        ) from error


def first_clash(own: PreTrainedTokenizerBase, given: PreTrainedTokenizerBase) -> str | None:
    """The first difference between two vocabularies, in words.

    An added token that only one of them has does not count, even at another token's id: models reserve ids for that.
    """
    own_ids = own.get_vocab()
    given_ids = given.get_vocab()
    moved = [token for token, number in own_ids.items() if given_ids.get(token, number) != number]
    if moved:
        token = min(moved, key=lambda token: own_ids[token])
        return f"gives {token!r} the id {given_ids[token]}, where the model's own gives it {own_ids[token]}"
    added = {*own.added_tokens_decoder, *given.added_tokens_decoder}
    own_tokens = {number: token for token, number in own_ids.items() if number not in added}
    taken = [(number, token) for token, number in given_ids.items() if own_tokens.get(number, token) != token]
    if taken:
        number, token = min(taken)
        return f"gives {token!r} the id {number}, which the model's own gives {own_tokens[number]!r}"
    return None


class Source:
    """The model that a run starts from. All its files are of one `commit`, which is None for a local path."""

    def __init__(self, model: str, tokenizer: str | None, revision: str | None = None) -> None:
        self.model = model
        path = Path(os.path.expanduser(model))
        self.bare = path.is_file() and path.suffix == ".json"
        self._tokenizer_name = tokenizer or (None if self.bare else model)
        self.borrows_tokenizer = tokenizer is not None
        if self.bare:
            _refuse_revision(model, revision)
        self._place = place = path.parent if self.bare else resolve_repo(model, revision)
        folder = _folder(place, ("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, _MODELOPT))
        self.config_file = path if self.bare else folder / "config.json"
        self.commit = place.commit if isinstance(place, HubModel) else None
        self.warnings = place.warnings if isinstance(place, HubModel) else []
        if not self.config_file.is_file() and self.config_file.with_name(ADAPTER_CONFIG).is_file():
            raise UserError(
                f"{model} holds an adapter, not a model. Give the merged model, which a run writes to final/, "
                "or the base model with this as --adapter, or continue that run with --resume."
            )
        if not self.config_file.is_file():
            raise UserError(f"{model} has no config.json. Give a Hugging Face model folder.")
        self.config = read_json(self.config_file)
        if not self.bare and (folder / _MODELOPT).is_file():
            self.config = _with_modelopt(self.config, read_json(folder / _MODELOPT))
        named = self.config.get("transformers_weights")
        if named and not self.bare:
            raise UserError(
                f"config.json points to {named} with `transformers_weights`, which is not supported. "
                "Save the model again with `save_pretrained`."
            )

    def weight_folder(self) -> Path:
        return weight_folder(self._place)

    def file_with(self, tensor: str) -> Path | None:
        """The file that would hold that tensor. No other weight file is downloaded."""
        folder = _folder(self._place, (SINGLE_FILE, INDEX_FILE))
        if (folder / SINGLE_FILE).is_file():
            return folder / SINGLE_FILE
        weight_map = read_json(folder / INDEX_FILE).get("weight_map") if (folder / INDEX_FILE).is_file() else None
        name = weight_map.get(tensor) if isinstance(weight_map, dict) else None
        if not isinstance(name, str) or Path(name).name != name:
            return None
        return _folder(self._place, (glob.escape(name),)) / name

    @property
    def wraps(self) -> bool:
        """Whether a vision tower lies beside the text model."""
        family = FAMILIES.get(str(self.config.get("model_type")))
        return family is not None and family.wraps is not None

    @cached_property
    def processor_files(self) -> list[Path]:
        """The files that say how images, video and sound are prepared for the tower."""
        if self.bare or not self.wraps:
            return []
        folder = _folder(self._place, _PROCESSOR_FILES)
        return [file for pattern in _PROCESSOR_FILES for file in sorted(folder.glob(pattern))]

    def image_reader(self, vision: Vision, max_tokens: int | None) -> ImageReader:
        """The reader of images for this model. It fetches and loads nothing until there is one."""
        return ImageReader(vision, lambda: self.processor_files, max_tokens, lambda: self.tokenizer)

    @cached_property
    def tokenizer_files(self) -> dict[str, Path]:
        """The tokenizer's files, by their path in a model folder. Empty for a model that has no tokenizer."""
        if self._tokenizer_name is None:
            return {}
        files = tokenizer_files_in(self._tokenizer_folder)
        if self.borrows_tokenizer and not files.keys() & VOCABULARIES:
            raise UserError(f"--tokenizer {self._tokenizer_name} has no tokenizer.json. Give a folder with one.")
        return {} if self.tokenizer_names_code and not files.keys() & VOCABULARIES else files

    @cached_property
    def tokenizer_names_code(self) -> bool:
        return self._tokenizer_name is not None and _names_code(self._tokenizer_folder)

    @cached_property
    def _tokenizer_folder(self) -> Path:
        assert self._tokenizer_name is not None
        is_own = self._tokenizer_name == self.model and not self.bare
        return _folder(self._place if is_own else resolve_repo(self._tokenizer_name), (*TOKENIZER_FILES, "config.json"))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Given a folder without a vocabulary, transformers would build an empty tokenizer and say nothing.
        if not self.tokenizer_files.keys() & VOCABULARIES:
            has = "a tokenizer that is remote code, which is never run" if self.tokenizer_names_code else "no tokenizer"
            raise UserError(
                f"The data is text, and {self.model} has {has}. Give --tokenizer with a tokenizer.json, or token ids."
            )
        assert self._tokenizer_name is not None
        tokenizer = _load_tokenizer(self._tokenizer_name, self._tokenizer_folder)
        own = None if self.bare or self._tokenizer_name == self.model else self._own_tokenizer()
        clash = None if own is None else first_clash(own, tokenizer)
        if clash:
            raise UserError(
                f"--tokenizer {self._tokenizer_name} {clash}, so the weights of {self.model} would read other text. "
                "Leave --tokenizer out. To take only a chat template from it, give it as --chat-template."
            )
        return tokenizer

    def _own_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The model's own tokenizer, or None where it has none that loads, which is what --tokenizer is for."""
        folder = _folder(self._place, TOKENIZER_FILES)
        if not any((folder / name).is_file() for name in VOCABULARIES):
            return None
        try:
            return _load_tokenizer(self.model, folder)
        except UserError:
            return None


def open_config(name: str) -> Source:
    """The source that a config names.

    A file that is called config.json stands for its folder, so the files beside it come along.
    """
    path = Path(name).expanduser()
    return Source(str(path.parent) if path.name == "config.json" and path.is_file() else name, None)
