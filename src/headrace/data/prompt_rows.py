"""The prompts of an RL run. They take the place of packed sequences in the data order, one prompt for a row."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.base.sharing import Sharing
from headrace.config import Options
from headrace.data.packing.mixture import held_out
from headrace.data.packing.sequences import DataReport, PackedBatch, Rows, describe_images
from headrace.data.prompts import Prompt, PromptReader
from headrace.data.read.notes import Notes, Skipped, counted, describe_skipped
from headrace.data.schemas.kinds import IGNORE, Example

# By default a sequence holds a prompt with all its answers, up to this length. A CPU's attention is quadratic in it.
_LONGEST_TREE = {"cpu": 512, "cuda": 5120}
_OBSERVATION_TOKENS = 1024  # The least room for the text that an environment adds to a prompt.
_ROW_MULTIPLE = 64
_LEAST_PASSES = 4  # in a step. The last is filled up with padding, so larger passes would waste more.


class PromptRows(Rows):
    """Prompts to answer. Their sequences are packed in each step, once the answers are known."""

    def __init__(self, prompts: Sequence[Prompt], reader: PromptReader, notes: Notes | None = None) -> None:
        self.prompts = prompts
        self.reader = reader
        self.tokens = sum(len(prompt.ids) for prompt in prompts)
        self.longest_prompt = max(len(prompt.ids) for prompt in prompts)
        self.longest_document = self.longest_prompt + reader.options.max_new_tokens
        self.seq_len = self.most_targets = self.longest_document
        self.one_per_row = False
        self.stop_tokens = sorted(reader.stop_tokens)
        self.source_names = ["data"]
        self.summary = f"{counted(len(prompts), 'prompt')} of up to {counted(self.longest_prompt, 'token')}"
        features = [len(image.places) for prompt in prompts for image in prompt.images]
        self.largest_image = max(features, default=0)
        self.image_share = sum(features) / self.tokens
        self.summary += describe_images(features)
        digest = hashlib.sha256()
        for prompt in prompts:  # Rewards read the fields.
            digest.update(json.dumps([prompt.ids, dict(prompt.fields)], default=str).encode())
            digest.update("".join(image.digest for image, _ in prompt.images).encode())
        self.digest = digest.hexdigest()
        notes = notes or Notes()
        skipped: list[Skipped] = [{"place": str(place), "cause": cause} for place, cause in notes.refused]
        sentences = notes.sentences() + describe_skipped(skipped)
        truncations: dict[str, Any] = {"warnings": [], "examples": []}  # A prompt is never cut.
        self.report = DataReport(notes=sentences, warnings=sentences, truncations=truncations, skipped=skipped)

    def __len__(self) -> int:
        return len(self.prompts)

    def take(self, indices: np.ndarray) -> PackedBatch:
        raise AssertionError("Prompts have no targets.")

    def take_sources(self, indices: np.ndarray) -> np.ndarray:
        raise AssertionError("Prompts have no targets.")

    def documents_in(self, row: int) -> list[Example]:
        ids = np.array(self.prompts[row].ids, np.int32)
        return [Example(ids, np.full_like(ids, IGNORE), self.prompts[row].images)]

    def tokens_among(self, candidates: Sequence[int], vocab_size: int) -> list[int]:
        """None, since RL teaches no new token."""
        return []


def read_prompts(reader: PromptReader) -> tuple[PromptRows, PromptRows | None]:
    """The prompts to train on, and those that are held out."""
    options = reader.options
    notes = Notes(options.skip_invalid)
    prompts = reader.read(notes)
    if options.eval_data:
        eval_notes = Notes(options.skip_invalid)
        eval_prompts = reader.read(eval_notes, options.eval_data)
        return PromptRows(prompts, reader, notes), PromptRows(eval_prompts, reader, eval_notes)
    if not options.eval_split:
        return PromptRows(prompts, reader, notes), None
    count = round(options.eval_split * len(prompts))
    held = set(held_out(len(prompts), count, options.eval_split, options.seed).tolist())
    trained = [prompt for index, prompt in enumerate(prompts) if index not in held]
    return PromptRows(trained, reader, notes), PromptRows([prompts[index] for index in sorted(held)], reader)


def with_rl_shape(options: Options, longest_prompt: int, sharing: Sharing | None) -> Options:
    """The options with a sequence length and a batch size. In RL they size a pass, and do not change the result."""
    new_tokens = options.max_new_tokens
    stem, branch = 0, longest_prompt + new_tokens
    if sharing:  # Each answer has its own copy of the token that predicts its first, and is aligned.
        multiple = sharing.multiple
        stem = (longest_prompt - 1) // multiple * multiple
        branch = new_tokens + multiple + -new_tokens % multiple
    room = options.seq_len or _LONGEST_TREE[options.device or "cuda"]
    most_answers = max((room - stem) // branch, 1)  # in a sequence
    trees = -(-options.num_generations // most_answers)  # of a group
    needed = stem + -(-options.num_generations // trees) * branch
    if options.environment:
        needed = max(needed, longest_prompt + _OBSERVATION_TOKENS + new_tokens)
    unit = options.batch_unit
    rows = 1 if options.device == "cpu" else options.prompts_per_step * trees // _LEAST_PASSES
    batch = max(min(rows, options.batch_sequences) // unit, 1) * unit
    seq_len = options.seq_len or needed + -needed % _ROW_MULTIPLE
    return replace(options, seq_len=seq_len, global_batch_size=options.global_batch_size or batch)
