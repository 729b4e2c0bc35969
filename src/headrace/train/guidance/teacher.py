"""A teacher is planned, loaded and run by itself. It has left the memory before the student enters."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from headrace.checkpoint.read.fingerprint import hashing_weights
from headrace.checkpoint.read.source import VOCABULARIES, Source, first_clash
from headrace.config import Options
from headrace.data import Rows
from headrace.data.special import tokens_among
from headrace.errors import UserError
from headrace.model.objectives.distillation import TOP_IDS, TOP_LOGPROBS, Teaching
from headrace.train.guidance.scores import CachedScores
from headrace.train.logs.display import Display
from headrace.train.memory import explain_out_of_memory
from headrace.train.preparation import Prepared
from headrace.train.setup import Setup
from headrace.train.step.inputs import describe_packing
from headrace.train.step.scorer import Scorer

_SHARED = ("dtype", "device", "seq_len", "global_batch_size", "nproc", "cp", "offload", "gpu_memory", "deterministic")


def _has_tokenizer(source: Source) -> bool:
    return bool(source.tokenizer_files.keys() & VOCABULARIES)


def _check_tokenizers(teacher: Setup, student: Setup, run: Prepared) -> None:
    """Every id of the data must mean the same to both."""
    sizes = teacher.model.spec.vocab_size, student.model.spec.vocab_size
    remedy = "Choose a teacher with the model's tokenizer, or train on text that this one has generated."
    if not (_has_tokenizer(teacher.source) and _has_tokenizer(student.source)):
        if sizes[0] != sizes[1]:
            raise UserError(f"It has {sizes[0]:,} token ids, and the model has {sizes[1]:,}. {remedy}")
        return
    own, theirs = student.source.tokenizer, teacher.source.tokenizer
    if clash := first_clash(own, theirs):
        raise UserError(f"Its tokenizer {clash}. {remedy}")
    known = {number: token for token, number in theirs.get_vocab().items() if number < sizes[0]}
    spelled = {number: token for token, number in own.get_vocab().items()}
    used = {number for rows in run.all_rows for number in tokens_among(rows.documents, range(sizes[1]), sizes[1])}
    for number in sorted(used):
        if number >= sizes[0] or known.get(number) != spelled.get(number):
            raise UserError(f"Its tokenizer lacks the data's {spelled.get(number)!r}, which is id {number}. {remedy}")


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
            _check_tokenizers(setup, student, run)
            words = min(setup.model.spec.vocab_size, student.model.spec.vocab_size)
            if options.teacher_top_k > words:
                raise UserError(f"It has {words} tokens, which is fewer than --teacher-top-k. Give a smaller one.")
            with display.phase(f"Reading {self._name}", bar=False):
                stored = setup.weights.stored
            with hashing_weights(stored, setup.world) as weights_hash:
                self.weights_hash = weights_hash()
        self._teaching = Teaching(options.teacher_top_k, words)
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
        setup, teaching = self._setup, self._teaching
        kind = np.dtype([(TOP_IDS, "<i4", (teaching.top_k,)), (TOP_LOGPROBS, "<f4", (teaching.top_k,))])
        model = [setup.source.config, self.weights_hash, setup.options.dtype, setup.options.device, teaching.words]
        found = {
            rows: CachedScores(rows, kind, model, self._run.data.cache, setup.world) for rows in self._run.all_rows
        }
        if missing := {rows: scores for rows, scores in found.items() if scores.missing}:
            with self._named(), explain_out_of_memory(setup, training=False):
                self._teach(missing, display)
            gc.collect()
            if setup.device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(setup.device)  # The run's metrics have the student's.
        for rows, scores in found.items():
            rows.annotation = scores.add_columns

    def _teach(self, missing: dict[Rows, CachedScores], display: Display) -> None:
        with display.phase("Loading the teacher"):
            self._setup.settle()
            loaded = self._setup.load(training=False)
        for rows, scores in missing.items():
            scorer = Scorer(loaded, describe_packing(rows, loaded.deterministic), self._teaching)
            with display.phase("Scoring the data under the teacher") as advance:
                scores.compute(
                    scorer, lambda x: {name: x.read(name) for name in (TOP_IDS, TOP_LOGPROBS)}, advance, "it"
                )
