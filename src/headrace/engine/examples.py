"""The examples of a `Session`'s call or an RL step: checked, packed into sequences, and their results unpacked."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from headrace.base.images import PlacedImage
from headrace.base.sharing import Sharing
from headrace.data import IGNORE, Example, PackedBatch
from headrace.data.images.reader import ImageReader
from headrace.data.packing.best_fit import as_documents
from headrace.data.packing.forests import pack_forests
from headrace.data.read.images import ImageError
from headrace.data.schemas.token_ids import are_shifted
from headrace.errors import UserError
from headrace.model.core.batch import Column
from headrace.model.objectives.policy import MIN_TEMPERATURE, TEMPERATURE
from headrace.model.parts.router import REPLAY
from headrace.model.spec import Spec

Examples = Sequence[Mapping[str, Any]]
Columns = dict[str, list[np.ndarray | None]]  # For each example, by the position that predicts; or None for `absent`.


def as_array(value: Any) -> np.ndarray:
    """A list, an array or a tensor on any device. What has no even shape becomes an array of one object."""
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach().to("cpu", torch.float64 if value.is_floating_point() else None)
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return np.asarray(None)


def numbers(examples: Examples, index: int, name: str, whole: bool = False) -> np.ndarray:
    """An example's column, as whole numbers or floats."""
    array = as_array(examples[index][name])
    if array.size and array.dtype.kind not in ("iu" if whole else "biuf"):
        kind = "whole numbers" if whole else "numbers"
        raise mistake(index, name, f"does not hold {kind} in an even shape. Give an array of them.")
    return array.astype(np.int64 if whole else np.float64)


def mistake(index: int, name: str, what: str) -> UserError:
    return UserError(f"`{name}` of example {index} {what}")


def check_length(index: int, name: str, array: np.ndarray, length: int) -> None:
    if array.shape != (length,):
        raise mistake(index, name, f"has the shape {list(array.shape)}. Give one value for each of its {length} ids.")


def with_images(name: str, given: Mapping[str, Any], text: Example, spec: Spec, reader: ImageReader | None) -> Example:
    """`text` with the images of the example or prompt that was `given`. Those of a sample have their places already."""
    if given.get("pixel_values") is not None:
        raise UserError(f"{name} has `pixel_values`, which would be ignored. Give the pictures themselves as `images`.")
    value: Any = next((given[key] for key in ("images", "image") if given.get(key) is not None), [])
    images = list(value) if isinstance(value, list | tuple) and not isinstance(value, PlacedImage) else [value]
    if not images:
        return text
    if spec.vision is None:
        raise UserError(f"{name} has `images`, which the model would not see. Give text alone, or another model.")
    if all(isinstance(image, PlacedImage) for image in images):
        places = np.concatenate([image.places for image in images])
        are_valid = places[-1] < len(text) and (np.diff(places) > 0).all()
        if are_valid and (text.input_ids[places] == spec.vision.image_token).all():
            labels = text.labels.copy()
            labels[places] = IGNORE
            return Example(text.input_ids, labels, tuple(images))
    assert reader is not None
    try:
        return reader.example(
            text.input_ids, text.labels, [x.image if isinstance(x, PlacedImage) else x for x in images]
        )
    except ImageError as error:
        raise UserError(f"{name}: {error}") from error


def _document(examples: Examples, index: int, spec: Spec, seq_len: int, reader: ImageReader | None) -> Example:
    example = examples[index]
    if not isinstance(example, Mapping) or example.get("input_ids") is None:
        raise UserError(f"Example {index} has no `input_ids`. Give a list of dicts that have them.")
    ids = numbers(examples, index, "input_ids", whole=True)
    if ids.ndim != 1 or not ids.size:
        raise mistake(index, "input_ids", f"has the shape {list(ids.shape)}. Give one flat list of ids.")
    if len(ids) > seq_len:
        raise mistake(index, "input_ids", f"has {len(ids):,} ids, and a row holds {seq_len:,}. Raise `seq_len`.")
    labels = ids if example.get("labels") is None else numbers(examples, index, "labels", whole=True)
    check_length(index, "labels", labels, len(ids))
    for name, values in (("input_ids", ids), ("labels", labels[labels != IGNORE])):
        wrong = values[(values < 0) | (values >= spec.vocab_size)]
        if len(wrong):
            raise mistake(index, name, f"holds {wrong[0]}, and the model's ids run from 0 to {spec.vocab_size - 1}.")
    if are_shifted(ids, labels):
        raise mistake(index, "labels", "are its ids shifted by one. Give them unshifted, as in transformers.")
    if example.get("attention_mask") is not None and not numbers(examples, index, "attention_mask").all():
        raise mistake(index, "attention_mask", "marks padding. Give each example without any.")
    if example.get("position_ids") is not None and np.any(np.diff(numbers(examples, index, "position_ids")) != 1):
        raise mistake(index, "position_ids", "do not count up, and would be ignored. Give each document as an example.")
    if example.get("routed_experts") is not None and example.get(REPLAY) is None:
        raise mistake(index, "routed_experts", f"would be ignored. To replay them, name them `{REPLAY}`.")
    document = with_images(
        f"Example {index}", example, Example(ids.astype(np.int32), labels.astype(np.int32)), spec, reader
    )
    if len(document) > seq_len:
        remedy = "Raise `seq_len`, or lower `max_image_tokens`."
        raise mistake(index, "images", f"bring it to {len(document):,} ids, and a row holds {seq_len:,}. {remedy}")
    return document


def _routing(examples: Examples, index: int, length: int, spec: Spec) -> np.ndarray | None:
    """The experts to replay for an example, in all layers, with -1 where the router chooses."""
    if examples[index].get(REPLAY) is None:
        return None
    if not spec.experts:
        raise mistake(index, REPLAY, "chooses experts, and the model has none. Leave it out.")
    given = numbers(examples, index, REPLAY, whole=True)
    shape = [length, len(spec.routers), spec.top_k]
    if list(given.shape) not in (shape, [length - 1, *shape[1:]]):  # A sampler never routes its last token.
        meaning = "tokens, layers that have experts, and experts of a token"
        raise mistake(index, REPLAY, f"has the shape {list(given.shape)}. Give {shape}: {meaning}.")
    wrong = given[(given < 0) | (given >= spec.experts)]
    if len(wrong):
        raise mistake(index, REPLAY, f"names expert {wrong[0]}, and the model's run from 0 to {spec.experts - 1}.")
    twice = np.argwhere(np.diff(np.sort(given)) == 0)
    if len(twice):
        raise mistake(
            index, REPLAY, f"names one expert twice for token {twice[0, 0]}. Give {spec.top_k} different ones."
        )
    routing = np.full((length, spec.layers, spec.top_k), -1, dtype=np.int16)
    routing[: len(given), list(spec.routers)] = given
    return routing


def _temperature(examples: Examples, index: int, length: int) -> np.ndarray | None:
    """The temperature at which an example was sampled, for each token. A greedy sample is scored at 1."""
    if examples[index].get(TEMPERATURE) is None:
        return None
    given = numbers(examples, index, TEMPERATURE)
    if given.ndim or not (given == 0 or MIN_TEMPERATURE <= given <= np.finfo(np.float32).max):
        remedy = f"Give one number: 0 for a greedy sample, or from {MIN_TEMPERATURE:g} up."
        raise mistake(index, TEMPERATURE, f"cannot be {examples[index][TEMPERATURE]!r}. {remedy}")
    return np.full(length, given or 1, np.float32)


class Packed:
    """A call's examples, packed into sequences as one record, with their per-token columns."""

    def __init__(
        self, examples: Examples, spec: Spec, seq_len: int, sharing: Sharing | None, reader: ImageReader | None = None
    ) -> None:
        if isinstance(examples, Mapping) or not isinstance(examples, Sized) or not len(examples):
            raise UserError("There are no examples. Give a list with a dict for each.")
        self.examples = examples
        self.documents = [_document(examples, index, spec, seq_len, reader) for index in range(len(examples))]
        routing = [_routing(examples, index, len(x), spec) for index, x in enumerate(self.documents)]
        self.columns: Columns = {REPLAY: routing} if any(x is not None for x in routing) else {}
        replayed = None
        if self.columns:
            free = np.full((seq_len, spec.layers, spec.top_k), -1, dtype=np.int16)
            replayed = [free if own is None else own for own in routing]
        temperatures = [_temperature(examples, index, len(x)) for index, x in enumerate(self.documents)]
        if any(x is not None for x in temperatures):
            self.columns[TEMPERATURE] = temperatures
        documents = as_documents(self.documents, seq_len)
        self.rows = pack_forests(documents, seq_len, 0, sharing, np.zeros(len(documents), int), routing=replayed)

    @property
    def has_images(self) -> bool:
        return any(document.images for document in self.documents)

    @property
    def digest(self) -> str:
        """A hash of all that a pass reads."""
        digest = xxhash.xxh3_128(self.rows.digest.encode() + self.rows.origins.tobytes())
        for name, column in self.columns.items():
            for values in column:
                digest.update(name.encode() + (b"" if values is None else values.tobytes()))
        return digest.hexdigest()

    def _placed(self, indices: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields each example in the sequences at `indices`: its index, its sequence, and its tokens' places."""
        for document, sequence, places in self.rows.placed(indices):
            yield int(self.rows.origins[document]), sequence, places

    def _predictors(self, example: int) -> np.ndarray:
        """The example's positions that predict a target. A shared token's columns and score are its predictor's."""
        return np.flatnonzero(self.documents[example].labels[1:] != IGNORE)

    def take(self, indices: np.ndarray, kinds: Mapping[str, Column]) -> PackedBatch:
        batch = self.rows.take(indices)
        columns = {
            name: torch.full((*batch.tokens.shape, *kinds[name].shape), kinds[name].absent, dtype=kinds[name].dtype)
            for name in self.columns
        }
        arrays = {name: column.numpy() for name, column in columns.items()}
        for example, sequence, places in self._placed(indices):
            predictors = self._predictors(example)
            for name, values in self.columns.items():
                own = values[example]
                if own is not None:
                    written = slice(None) if name == REPLAY else predictors
                    arrays[name][sequence, places[written]] = own[written]
        return replace(batch, columns=arrays)

    def unpack_logprobs(self, indices: np.ndarray, losses: np.ndarray) -> dict[int, Tensor]:
        """Each example's log-probabilities, by the position that is predicted, from `losses` [sequences, seq_len]."""
        logprobs = {}
        for example, sequence, places in self._placed(indices):
            predictors = self._predictors(example)
            values = np.zeros(len(places), losses.dtype)
            values[predictors + 1] -= losses[sequence, places[predictors]]
            logprobs[example] = torch.from_numpy(values)
        return logprobs

    def unpack_routing(self, indices: np.ndarray, routing: np.ndarray) -> dict[int, Tensor]:
        """Each example's part of `routing` [sequences, seq_len, layers, top_k]."""
        return {x: torch.from_numpy(routing[sequence, places]).long() for x, sequence, places in self._placed(indices)}
