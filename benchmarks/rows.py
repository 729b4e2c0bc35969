"""What a peer needs to match a run: the same packed sequences, and the same LoRA targets."""

from collections.abc import Sequence
from typing import Any

from headrace.config import Options
from headrace.data import PackedSequences
from headrace.data.images.reader import ImageReader
from headrace.data.load import Data, GetTokenizer
from headrace.data.packing.mixture import Mixture
from headrace.train.model_source import image_reader
from headrace.train.run_config import RunConfig


def load_rows(
    files: Sequence[str], options: Options, vocab_size: int, tokenizer: GetTokenizer, images: ImageReader | None = None
) -> PackedSequences:
    """The packed sequences of all of `files`."""
    return Data(Mixture(files), options, vocab_size, tokenizer, images=images).pack(options)


def read_rows(run_config: RunConfig, files: Sequence[str] = ()) -> PackedSequences:
    """The packed sequences of `files`, or of the run's own data."""
    options, source, spec = run_config.options, run_config.source, run_config.model.spec
    images = image_reader(source, spec, options)
    return load_rows(files or options.data, options, spec.vocab_size, lambda: source.tokenizer, images)


def adapter_targets(run_config: RunConfig) -> dict[str, Any]:
    """PEFT's `target_modules` and `target_parameters` for the weights that the run adapts."""
    targets: dict[str, Any] = {"target_modules": set(), "target_parameters": set()}
    for weight in run_config.model.adapters:
        names = run_config.family.names[weight.role][-1]
        if weight.kind == "experts":
            targets["target_parameters"] |= set(names)
        else:
            targets["target_modules"] |= {name.split(".")[-2] for name in names}
    return {key: sorted(names) for key, names in targets.items()}
