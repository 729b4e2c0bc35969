"""A teacher is planned, loaded and run by itself. It has left the memory before the student enters."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.config import Options
from headrace.data import RowBatch, Rows
from headrace.data.packing.rows import counted
from headrace.engine.inputs import ScoredInputs
from headrace.errors import UserError
from headrace.model.objectives.distillation import TOP_IDS, TOP_LOGPROBS, TeacherTopK
from headrace.train.cached_scores import CachedScores
from headrace.train.logs.display import Display
from headrace.train.oom import explain_out_of_memory
from headrace.train.preparation import Prepared
from headrace.train.setup import Setup
from headrace.train.teacher_vocabulary import SharedVocabulary

_SHARED = ("dtype", "device", "seq_len", "global_batch_size", "nproc", "cp", "offload", "gpu_memory", "deterministic")


def _read_top_k(inputs: ScoredInputs) -> dict[str, np.ndarray]:
    return {name: inputs.read(name) for name in (TOP_IDS, TOP_LOGPROBS)}


def _annotate(
    rows: Rows, scores: CachedScores, vocabulary: SharedVocabulary, indices: np.ndarray, batch: RowBatch
) -> RowBatch:
    return vocabulary.with_own_stops(scores.add_columns(rows, indices, batch))


class Teacher:
    def __init__(self, run: Prepared, display: Display) -> None:
        """Refuses a teacher that cannot teach this model, before either is loaded."""
        student, options = run.setup, run.setup.options
        self._run, self._name = run, str(options.teacher)
        with self._named():
            own = Options(model=self._name, cuda_graph="off", **{name: getattr(options, name) for name in _SHARED})
            connected = student.world.nccl_bytes
            self._setup = setup = Setup(own, student.world, training=False)
            student.reserve(student.world.nccl_bytes - connected)  # Its communicators outlast it.
            if setup.source.bare:
                raise UserError("It is a config without weights, and knows nothing. Give the model's folder.")
            self._vocabulary = SharedVocabulary(setup, run)
            shared = setup.model.spec.vocab_size - len(self._vocabulary.foreign)
            if options.teacher_top_k > shared:
                raise UserError(
                    f"It shares {shared} tokens with the model, fewer than --teacher-top-k. Give a smaller one."
                )
            with display.phase(f"Reading {self._name}", bar=False):
                stored = setup.weights.stored
            with hashing_weights(stored, setup.world) as weights_hash:
                self.weights_hash = weights_hash()
        self.stop_tokens = self._vocabulary.stop_tokens  # The student's export must stop at these.
        lacking = self._vocabulary.foreign_tokens
        if lacking:
            display.warn(
                f"The model's tokenizer lacks {counted(len(lacking), 'token')} of the teacher's (first: "
                f"{lacking[0]!r}). Where the teacher would mostly write such a token, the model learns the data's."
            )
        longest = max(rows.longest_document for rows in run.all_rows)
        if longest > (most := setup.model.spec.config.max_position_embeddings):
            display.warn(f"Documents have up to {longest} tokens, and the teacher's context holds {most}.")

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"--teacher {self._name}: {error}") from error

    def attach(self, display: Display) -> None:
        setup = self._setup
        top_k = self._run.setup.options.teacher_top_k
        kind = np.dtype([(TOP_IDS, "<i4", (top_k,)), (TOP_LOGPROBS, "<f4", (top_k,))])
        foreign = self._vocabulary.foreign
        model = [setup.source.config, self.weights_hash, setup.options.dtype, setup.options.device, foreign]
        scores = CachedScores(self._run, kind, model, "it")
        if scores.missing:
            with self._named(), explain_out_of_memory(setup, training=False):
                self._teach(scores, top_k, display)
            gc.collect()
            if setup.device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(setup.device)  # The run's metrics have the student's.
        for rows in self._run.all_rows:
            rows.annotation = partial(_annotate, rows, scores, self._vocabulary)

    def _teach(self, scores: CachedScores, top_k: int, display: Display) -> None:
        with display.phase("Loading the teacher"):
            self._setup.settle()
            loaded = self._setup.load(training=False)
        foreign = torch.tensor(self._vocabulary.foreign, dtype=torch.int64, device=self._setup.device)
        scores.compute(loaded, TeacherTopK(top_k, foreign), _read_top_k, display, "Scoring the data under the teacher")
