"""`Session`: sample, forward, backward and update, for users who write the loop. See docs/post-training.md."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, overload

import numpy as np
import torch
from torch import Tensor

from headrace.api.losses import LossFunction, built_in_columns, differentiate
from headrace.api.sampling import Prompts, digest_of, requests_for, sampling_params
from headrace.api.session_build import (
    load_session,
    make_room_for_images,
    read_checkpoint,
    session_config,
    session_files,
)
from headrace.base.public_types import Scored
from headrace.checkpoint.formats.hf_files import GENERATION_CONFIG
from headrace.checkpoint.formats.manifest import Progress
from headrace.checkpoint.write.gather import named_tensors
from headrace.checkpoint.write.model_folder import check_free
from headrace.checkpoint.write.publish import cannot_write
from headrace.checkpoint.write.saver import check_shared_folder
from headrace.config import Options
from headrace.data import IGNORE
from headrace.engine.examples import Examples, Packed
from headrace.engine.passes import Passes, in_order
from headrace.engine.residence import Residence
from headrace.engine.sampler.examples import as_example, for_other_ranks, from_any_rank
from headrace.engine.sampler.sampler import Sampler
from headrace.errors import UserError
from headrace.runtime.distributed.context import init_distributed
from headrace.train.export import FINAL, make_savers
from headrace.train.finite_checks import check_trained
from headrace.train.lr_schedule import peak_rate
from headrace.train.model_source import image_reader
from headrace.train.oom import explain_out_of_memory
from headrace.train.sampling import default_stop_ids, derived_seed

Folder = str | os.PathLike[str]


def _make_free(folder: Path) -> None:
    """Checks that the folder can be written, and leaves its name free for the finished draft."""
    try:
        check_free(folder)
        folder.mkdir(parents=True, exist_ok=True)
        folder.rmdir()
    except OSError as error:
        raise cannot_write(folder, error) from error


class Session:
    """A loaded model with its optimizer. Under torchrun, all ranks make the same calls with the same examples.

    `checkpoint` is a folder that `save` wrote, or a run's checkpoint, to go on from.
    """

    def __init__(self, options: Options, checkpoint: Folder | None = None) -> None:
        with ExitStack() as stack, torch.inference_mode(False):
            self._world = stack.enter_context(init_distributed())
            start = None if checkpoint is None else read_checkpoint(checkpoint)
            config = session_config(options, self._world, start)
            self._config = config
            hf_assets = session_files(config, start)
            with self._computing():
                state, self._fingerprint = load_session(config, start)
                self._passes = Passes(state, config.step_config, config.sharing)
            self._accum_step = self._passes.accum_step
            self._residence = Residence(state, config.request, self._accum_step)
            self._sampler = Sampler(state, self._residence, config.options.cuda_graph != "off", keeps_routing=True)
            self._images = image_reader(config.source, config.model.spec, config.options)
            self._takes_images = config.model.spec.images is not None
            self._generation_config = json.loads(hf_assets[GENERATION_CONFIG])
            self._unseeded_samples = 0  # calls of `sample` without a seed, since the last step
            self._accum_step.optimizer.updates.fill_(start.progress.updates if start else 0)
            self._saver, exporters = make_savers(config, state.storage, hf_assets, publishes_adapter=False)
            self._exporter = exporters[FINAL]
            self._steps = start.progress.step if start else 0
            self._reset_sums()
            self._stack: ExitStack | None = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        stack = self._stack
        if stack:
            if error[0] is None:  # Otherwise other ranks may never finish what this one would wait for.
                self._accum_step.close()
            self._stack = None
            del self._sampler, self._residence, self._passes, self._accum_step, self._saver, self._exporter
            stack.__exit__(*error)

    def close(self) -> None:
        """Frees the model, and leaves the ranks."""
        self.__exit__(None, None, None)

    def _reset_sums(self) -> None:
        """Starts the loss and the counts of tokens of the next optimizer step."""
        self._loss = 0.0
        self._targets = 0
        self._input_tokens = 0
        self._computed_tokens = 0

    def _check_open(self) -> None:
        if self._stack is None:
            raise UserError("This Session is closed. Use it inside its `with` block.")
        self._residence.check_idle()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Leaves the caller's autocast and inference mode. The caller may use the GPU too, so memory is not capped."""
        with (
            torch.inference_mode(False),
            torch.autocast(self._config.device.type, enabled=False),
            torch.autocast("cpu", enabled=False),
            explain_out_of_memory(self._config, capped=False),
        ):
            yield

    @contextmanager
    def _agreed_by_ranks(self, describe: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Keeps the ranks in step: all raise if one fails inside, or if they then `describe` their call differently."""
        self._check_open()
        try:
            yield
        except Exception as error:
            self._world.all_gather_object((f"{type(error).__name__}: {error}", None))
            raise
        call = describe() if self._world.size > 1 else None
        failures, calls = zip(*self._world.all_gather_object((None, call)), strict=True)
        failure = next(filter(None, failures), None)
        if failure:
            raise UserError(f"Rank {failures.index(failure)} failed in this call. {failure}")
        if len(set(calls)) > 1:
            raise UserError("The ranks differ in this call. Give them all the same examples and arguments.")

    def _accept_images(self, needed: bool) -> None:
        """Loads the tower for the first call with images, unless the Session was planned with it. Collective."""
        if needed and not self._takes_images:
            with self._agreed_by_ranks(), self._computing():
                self._residence.replan(make_room_for_images(self._config))
                self._passes.accept_images()
            self._takes_images = True

    def sample(
        self,
        prompts: Prompts,
        n: int = 1,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop_ids: Collection[int] | None = None,
        seed: int | None = None,
    ) -> list[list[dict[str, Any]]]:
        """Draws `n` answers to each prompt from the current weights, as examples for `forward_backward`.

        `old_logprobs` are those of softmax(logits / temperature), before top-k and top-p; at 0, of the plain logits.
        `stop_ids` default to the model's. Without a `seed`, each call draws anew, and a rerun of the program alike.
        """
        config = self._config
        with self._agreed_by_ranks(lambda: ("sample", digest_of(requests))):
            spec = config.model.spec
            stops = default_stop_ids(self._generation_config, config.source) if stop_ids is None else stop_ids
            drawn = derived_seed(config.options.seed, self._steps, self._unseeded_samples) if seed is None else seed
            params = sampling_params(spec, max_new_tokens, temperature, top_p, top_k, stops, drawn)
            requests = requests_for(prompts, n, params, spec, config.seq_len, self._images)
        self._accept_images(any(request.images for request in requests))
        with self._agreed_by_ranks(), self._computing():
            own = self._sampler.sample(requests)
        self._unseeded_samples += seed is None
        sent = {index: [for_other_ranks(as_example(x)) for x in answers] for index, answers in own.items()}
        groups = zip(requests, in_order(self._world, sent), strict=True)
        return [[from_any_rank(example, request.images) for example in group] for request, group in groups]

    def _score(self, packed: Packed, routes: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        with self._computing():
            return self._passes.score(packed, routes)

    @overload
    def forward(self, examples: Examples, *, return_routing: Literal[False] = False) -> list[Tensor]: ...

    @overload
    def forward(self, examples: Examples, *, return_routing: Literal[True]) -> tuple[list[Tensor], list[Tensor]]: ...

    def forward(self, examples: Examples, *, return_routing: bool = False) -> Any:
        """The log-probability of each label of each example, given the ids before it, and 0 without a target.

        With `return_routing`, also the experts that each token took, in the form that an example's `routing` has.
        """
        with self._agreed_by_ranks(lambda: ("forward", return_routing, packed.digest)):
            if return_routing and not self._config.model.spec.experts:
                raise UserError("The model has no experts, so there is no routing to return.")
            packed = self._passes.pack(examples, self._images)
        self._accept_images(packed.has_images)
        logprobs, routing = self._score(packed, return_routing)
        return (logprobs, routing) if return_routing else logprobs

    def forward_backward(
        self,
        examples: Examples,
        loss: str | LossFunction = "cross_entropy",
        *,
        clip: Sequence[float] | float | None = None,
    ) -> Scored:
        """Adds the gradient of a loss to those since the last step.

        `loss` is "cross_entropy", "importance_sampling" or "ppo", each summed over the targets.
        Or it is a function of the examples and their log-probabilities, which costs one more forward pass.
        """
        with self._agreed_by_ranks(lambda: ("forward_backward", callable(loss), packed.digest)):
            if clip is not None and loss != "ppo":
                raise UserError('`clip` is for loss="ppo". Leave it out.')
            packed = self._passes.pack(examples, self._images)
            packed.columns |= {} if callable(loss) else built_in_columns(packed, loss, clip)
        self._accept_images(packed.has_images)
        if callable(loss):
            logprobs = self._score(packed)[0]
            with self._agreed_by_ranks():
                value, columns = differentiate(packed, loss, logprobs)
            packed.columns |= columns
            self._add(packed)
        else:
            value, logprobs = self._add(packed)
        self._loss += value
        self._targets += sum(int(np.count_nonzero(x.labels[1:] != IGNORE)) for x in packed.documents)
        return Scored(loss=value, logprobs=logprobs)

    def _add(self, packed: Packed) -> tuple[float, list[Tensor]]:
        try:
            with self._computing():
                added = self._passes.add(packed)
        except BaseException as error:
            error.add_note("The sums held a part of this call, so all gradients since the last step were dropped.")
            self._reset_sums()
            self._accum_step.clear()
            raise
        self._input_tokens += added.input_tokens
        self._computed_tokens += added.computed_tokens
        return added.loss, added.logprobs

    def optim_step(self, learning_rate: float | None = None) -> dict[str, float]:
        """Clips the sum of the gradients since the last step, and updates. The rate defaults to that of the options."""
        with self._agreed_by_ranks(lambda: ("optim_step", rate)):
            rate = peak_rate(self._config.options) if learning_rate is None else learning_rate
            rate = float(rate) if isinstance(rate, SupportsFloat) else math.nan
            if not 0 <= rate < math.inf:
                raise UserError(f"The learning rate cannot be {learning_rate!r}. Give a number from 0 up.")
            if not self._targets:
                raise UserError("There are no gradients to step by. Call `forward_backward` on examples with targets.")
        with self._computing():
            norm = self._accum_step.update(rate)
        self._steps += 1
        self._unseeded_samples = 0
        metrics = {"step": self._steps, "loss": self._loss, "tokens": self._targets, "grad_norm": norm, "lr": rate}
        metrics |= {"input_tokens": self._input_tokens, "computed_tokens": self._computed_tokens}
        self._reset_sums()
        return metrics | {"skipped": not math.isfinite(norm)}

    def weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """The tensors of an export by their names, as copies on the host, one weight at a time.

        They have the export's dtypes and bits. With `dtype=torch.float32` they are not rounded.
        """
        self._check_open()
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise UserError(f"`dtype` cannot be {dtype!r}. Give torch.float32, torch.bfloat16 or torch.float16.")
        source = self._config.weights
        tensors = named_tensors(
            self._accum_step.storage, source.layout, source.model.weights, source.fingerprint, self._world, dtype
        )
        while True:
            with self._computing():
                named = next(tensors, None)
            if named is None:
                return
            yield named

    def _claim(self, name: Folder) -> tuple[Path, Progress]:
        folder = Path(name).expanduser().resolve()
        with self._agreed_by_ranks(lambda: folder.name):
            if self._world.rank == 0:
                _make_free(folder)
        check_shared_folder(folder.parent, self._world)
        check_trained(self._config, self._accum_step.storage, self._steps)
        return folder, Progress(self._steps, int(self._accum_step.optimizer.updates), self._fingerprint)

    def save(self, folder: Folder) -> None:
        """Saves a checkpoint, with the optimizer's state. Under LoRA it is also an adapter's folder."""
        if self._targets:
            raise UserError("A checkpoint holds no gradients, and there are some. Call `optim_step` before `save`.")
        path, progress = self._claim(folder)
        self._saver.save_state(path, progress)
        self._saver.wait()

    def export(self, folder: Folder) -> None:
        """Writes a model folder, with any adapters merged in."""
        path, progress = self._claim(folder)
        with self._computing():
            self._exporter.save_model(path, progress)
        self._exporter.wait()
