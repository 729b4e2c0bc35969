"""The teacher of knowledge distillation, whose top-k log-probabilities are computed once before training."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.config import Options
from headrace.data import PackedBatch, PackedSequences
from headrace.data.read.notes import counted
from headrace.engine.inputs import ScoredInputs
from headrace.errors import UserError
from headrace.model.objectives.distillation import TOP_IDS, TOP_LOGPROBS, TeacherTopK
from headrace.train.build import build_config, load_state, replan
from headrace.train.cached_scores import CachedScores
from headrace.train.logs.display import Display
from headrace.train.oom import explain_out_of_memory
from headrace.train.run_config import RunConfig, RunData
from headrace.train.teacher_images import check_sees_alike
from headrace.train.teacher_vocabulary import SharedVocabulary

_SHARED = (
    "dtype",
    "device",
    "seq_len",
    "global_batch_size",
    "nproc",
    "cp",
    "offload",
    "gpu_memory",
    "host_memory",
    "deterministic",
    "share_prefixes",
)


def _read_top_k(inputs: ScoredInputs) -> dict[str, np.ndarray]:
    return {name: inputs.read(name) for name in (TOP_IDS, TOP_LOGPROBS)}


def _annotate(
    rows: PackedSequences, scores: CachedScores, vocabulary: SharedVocabulary, indices: np.ndarray, batch: PackedBatch
) -> PackedBatch:
    return vocabulary.with_own_stops(scores.add_columns(rows, indices, batch))


class Teacher:
    """A teacher is planned, loaded and run by itself. It has left the memory before the student enters."""

    def __init__(self, student: RunConfig, data: RunData, display: Display) -> None:
        """Refuses a teacher that cannot teach this model, before either is loaded."""
        options = student.options
        self._data = data
        self._name = str(options.teacher)
        self._top_k = options.teacher_top_k
        with self._named():
            own = Options(model=self._name, cuda_graph="off", **{name: getattr(options, name) for name in _SHARED})
            connected = student.world.nccl_bytes
            config = build_config(own, student.world, training=False, rows=data.parts)
            self._config = config
            self.nccl_bytes = student.world.nccl_bytes - connected  # of its communicators, which outlast it
            if config.source.bare:
                raise UserError("It is a config without weights, and knows nothing. Give the model's folder.")
            if student.model.spec.images:
                check_sees_alike(config, student)
            self._vocabulary = SharedVocabulary(config, student, data)
            shared = config.model.spec.vocab_size - len(self._vocabulary.foreign)
            if options.teacher_top_k > shared:
                raise UserError(
                    f"It shares {shared} tokens with the model, fewer than --teacher-top-k. Give a smaller one."
                )
            with display.phase(f"Reading {self._name}", bar=False):
                stored = config.weights.stored
            with hashing_weights(stored, config.world) as weights_hash:
                self.weights_hash = weights_hash()
        self.stop_tokens = self._vocabulary.stop_tokens  # The student's export must stop at these.
        lacking = self._vocabulary.foreign_tokens
        if lacking:
            display.warn(
                f"The model's tokenizer lacks {counted(len(lacking), 'token')} of the teacher's (first: "
                f"{lacking[0]!r}). Where the teacher would mostly write such a token, the model learns the data's."
            )
        longest = max(rows.longest_document for rows in data.all_rows)
        most = config.model.spec.config.max_position_embeddings
        if longest > most:
            display.warn(f"Documents have up to {longest} tokens, and the teacher's context holds {most}.")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"--teacher {self._name}: {error}") from error

    def attach(self, display: Display) -> None:
        """Adds the teacher's log-probabilities to the batches. It is loaded only if the cache lacks some."""
        options = self._config.options
        kind = np.dtype([(TOP_IDS, "<i4", (self._top_k,)), (TOP_LOGPROBS, "<f4", (self._top_k,))])
        model = [self._config.source.config, self.weights_hash, options.dtype, options.device, self._vocabulary.foreign]
        scores = CachedScores(self._config, self._data, kind, model, "it")
        if scores.missing:
            with self._named():
                self._config = replan(self._config)
                with explain_out_of_memory(self._config):
                    self._score(scores, display)
            gc.collect()
            if self._config.device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(self._config.device)  # The run's metrics have the student's.
        for rows in self._data.all_rows:
            rows.annotation = partial(_annotate, rows, scores, self._vocabulary)

    def _score(self, scores: CachedScores, display: Display) -> None:
        with display.phase("Loading the teacher"):
            state = load_state(self._config)
        foreign = torch.tensor(self._vocabulary.foreign, dtype=torch.int64, device=self._config.device)
        objective = TeacherTopK(self._top_k, foreign)
        scores.compute(state, objective, _read_top_k, display, "Scoring the data under the teacher")
