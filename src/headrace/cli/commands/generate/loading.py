"""Loads a model into transformers, with an adapter merged in as `final/` would have it. It needs no PEFT."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from headrace.base.drafts import scratch_folder
from headrace.checkpoint.formats.tensor_files import list_tensors
from headrace.checkpoint.names.peft import paths_of
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.fingerprint import weights_fingerprint
from headrace.checkpoint.read.source import Source
from headrace.cli.commands.convert import run_convert
from headrace.errors import UserError, one_line
from headrace.model.families.quantization import needs_converting, quantization_of, refuse_quantization

_PIECE = 1 << 24  # elements


def _from_folder(source: Source, folder: Path, dtype: str | None) -> Any:
    kind = AutoModelForImageTextToText if source.wraps else AutoModelForCausalLM
    try:
        model, report = kind.from_pretrained(
            folder, dtype=dtype or "auto", trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    except Exception as error:  # It passes on the errors of the config classes and of every quantisation library.
        raise UserError(f"transformers cannot load {source.model}: {one_line(error)}") from error
    missing = report["missing_keys"]
    if missing:
        raise UserError(f"{source.model} lacks the tensor {min(missing)}. Check that its download is complete.")
    stacks = [x for name, x in model.named_parameters() if x.ndim == 3 and ".experts." in name]
    if any(size % 8 for stack in stacks for size in stack.shape[1:]):  # torch's grouped_mm needs aligned rows.
        model.set_experts_implementation("eager")
    return model


@torch.no_grad()
def _merge(model: Any, adapter: StoredAdapter, fingerprint: str) -> None:
    if adapter.spec.tuning.unties:
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone())
    changes = adapter.merges(fingerprint)
    for weight in (weight for weight in adapter.model.weights if weight.additions):
        change = changes[weight.name]()
        first = 0
        for path in paths_of(weight, adapter.names):
            parameter = model.get_parameter(path if weight.kind == "experts" else f"{path}.weight")
            if parameter.shape[-1] != weight.shape[-1]:
                raise AssertionError(f"transformers holds {path} as {list(parameter.shape)}.")
            merged = parameter.contiguous().clone()  # The parameter may be a view of the model's file.
            for piece in merged.view(-1).split(_PIECE):
                piece.copy_(change.apply(piece, first, piece.dtype))
                first += len(piece)
            parameter.data = merged


def load_model(source: Source, adapter: StoredAdapter | None, dtype: str | None) -> Any:
    """The model as transformers holds it, on the host, with `adapter` merged in."""
    if adapter is None and not needs_converting(source.config):
        return _from_folder(source, source.weight_folder(), dtype)
    refuse_quantization(source.config)  # Before any download.
    folder = source.weight_folder()
    if adapter:
        adapter.check_base(source.model, list_tensors(folder))
    if adapter and not quantization_of(source.config):
        model = _from_folder(source, folder, dtype)
        _merge(model, adapter, weights_fingerprint(list_tensors(folder)))
        return model
    # transformers may keep quantised weights as they are, and nothing can be added to those.
    with scratch_folder(Path(tempfile.gettempdir()), "headrace", mode=0o700) as scratch, redirect_stdout(sys.stderr):
        merged = Path(scratch, "merged")
        name = adapter.folder.name if adapter else None
        run_convert(str(folder), str(merged), config=None, dtype=None, quantize=None, layout=None, adapter=name)
        return _from_folder(source, merged, dtype)
