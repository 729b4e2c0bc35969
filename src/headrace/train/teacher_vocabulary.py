"""The vocabulary that a teacher shares with its student, and the student's stop tokens for the teacher's."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.checkpoint.formats.hf_files import VOCABULARIES
from headrace.checkpoint.read.source import Source, first_clash
from headrace.checkpoint.write.hf_assets import gather_hf_assets
from headrace.data import PackedBatch
from headrace.errors import UserError
from headrace.model.objectives.distillation import TOP_IDS, TOP_LOGPROBS, UNUSED_LOGPROB
from headrace.train.run_config import RunConfig, RunData

_REMEDY = "Choose a teacher with the model's tokenizer, or train on text that this one has generated."


def _has_tokenizer(source: Source) -> bool:
    return bool(source.tokenizer_files.keys() & VOCABULARIES)


def _spellings(config: RunConfig) -> dict[int, str] | None:
    """The token of each id that both the tokenizer and the model's table have. None without a tokenizer."""
    if not _has_tokenizer(config.source):
        return None
    vocabulary = config.source.tokenizer.get_vocab()
    return {number: token for token, number in vocabulary.items() if number < config.model.spec.vocab_size}


def _stop_tokens(config: RunConfig) -> list[int]:
    """The ids at which a server stops the model: its tokenizer's EOS, and those of its generation config."""
    source = config.source
    generation = json.loads(gather_hf_assets(source, config.options.dtype, ())["generation_config.json"])
    stated = generation.get("eos_token_id")
    stops = [source.tokenizer.eos_token_id if _has_tokenizer(source) else None]
    stops += stated if isinstance(stated, list) else [stated]
    size = config.model.spec.vocab_size
    return [token for token in dict.fromkeys(stops) if type(token) is int and 0 <= token < size]


class SharedVocabulary:
    """Refuses a teacher to which an id of the data means something else than to the student."""

    def __init__(self, teacher: RunConfig, student: RunConfig, data: RunData) -> None:
        size = student.model.spec.vocab_size
        teacher_size = teacher.model.spec.vocab_size
        own = _spellings(student)
        theirs = _spellings(teacher)
        used = [rows.tokens_among(range(size), size) for rows in (data.rows, data.eval_rows) if rows is not None]
        if own is None or theirs is None:
            if teacher_size != size:
                raise UserError(f"It has {teacher_size:,} token ids, and the model has {size:,}. {_REMEDY}")
            shared = set(range(size) if own is None else own)
        else:
            clash = first_clash(student.source.tokenizer, teacher.source.tokenizer)
            if clash:
                raise UserError(f"Its tokenizer {clash}. {_REMEDY}")
            for number in sorted(set().union(*used)):
                if number >= teacher_size or theirs.get(number) != own.get(number):
                    raise UserError(
                        f"Its tokenizer lacks the data's {own.get(number)!r}, which is id {number}. {_REMEDY}"
                    )
            shared = {number for number, token in own.items() if theirs.get(number) == token}

        teacher_stops = _stop_tokens(teacher)
        self.foreign = sorted(set(range(teacher_size)) - shared - set(teacher_stops))  # ids that are never taught
        self.foreign_tokens = [theirs[number] for number in self.foreign if number in theirs] if theirs else []
        self.stop_tokens = [token for token in teacher_stops if token in shared]  # for the export
        self._own_stops: list[int] = []
        self._replaced: list[int] = []  # the teacher's stop tokens that are taught as one of the student's
        if own is not None:
            stops = [*_stop_tokens(student), *(student.adapter.folder.stop_tokens if student.adapter else ())]
            stops = [token for token in (*stops, *data.rows.stop_tokens) if token in own]
            stops.sort(key=lambda token: token not in data.rows.stop_tokens)  # The data's come first, and of them EOS.
            self._match_stops(teacher_stops, stops, set(used[0]))

    def _match_stops(self, teacher_stops: Sequence[int], own_stops: Sequence[int], trained: set[int]) -> None:
        """The student learns to stop with a token of its own, which its template writes and LoRA trains the row of."""
        own_stops = [*own_stops, *(token for token in self.stop_tokens if token in trained)] or self.stop_tokens
        self._own_stops = sorted(own_stops, key=lambda token: token not in trained)
        kept = set(self.stop_tokens) & set(own_stops)
        self._replaced = [token for token in teacher_stops if token not in kept]
        if self._replaced and not own_stops:
            raise UserError(
                f"It stops at id {self._replaced[0]}, which the model's tokenizer lacks, and the model has no stop "
                "token to learn in its place. Set `eos_token` in the model's tokenizer_config.json."
            )
        if self._replaced:
            self.stop_tokens = list(dict.fromkeys([*self.stop_tokens, self._own_stops[0]]))

    def with_own_stops(self, batch: PackedBatch) -> PackedBatch:
        """Moves the probability of the teacher's other stop tokens to the student's: the target, if that is one."""
        if not self._replaced:
            return batch
        ids = batch.columns[TOP_IDS].copy()
        logprobs = batch.columns[TOP_LOGPROBS].copy()
        places = np.isin(ids, self._replaced).any(-1) & (batch.targets >= 0)
        targets = batch.targets[places][:, None]
        stops = np.where(np.isin(targets, self._own_stops), targets, self._own_stops[0])
        merged = np.isin(ids[places], self._replaced) | (ids[places] == stops)
        total = np.logaddexp.reduce(np.where(merged, logprobs[places], -np.inf), axis=1, keepdims=True)
        first = merged & (merged.cumsum(1) == 1)
        ids[places] = np.select([first, merged], [stops, targets], ids[places])
        logprobs[places] = np.select([first, merged], [total, UNUSED_LOGPROB], logprobs[places])
        return replace(batch, columns={**batch.columns, TOP_IDS: ids, TOP_LOGPROBS: logprobs})
