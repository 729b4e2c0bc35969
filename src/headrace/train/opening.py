"""The model that the options name, with the stored adapter that it starts from."""

from dataclasses import replace
from typing import NamedTuple

from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.config import Options, flag
from headrace.errors import UserError
from headrace.model.families.family import Family
from headrace.model.families.registry import describe
from headrace.model.from_options import configure
from headrace.model.spec import Spec


class Opened(NamedTuple):
    options: Options  # with the adapter's rank, alpha and targets
    source: Source
    family: Family
    spec: Spec  # as the run trains it
    adapter: StoredAdapter | None


def _adopt(options: Options, adapter: StoredAdapter) -> Options:
    lora = adapter.lora
    agrees = {
        "lora_rank": options.lora_rank == lora.rank,
        "lora_alpha": options.lora_alpha == lora.alpha,
        "lora_targets": adapter.possible_targets.intersection(options.lora_targets) == set(lora.targets),
    }
    own = {"lora_rank": lora.rank, "lora_alpha": f"{lora.alpha:g}", "lora_targets": " ".join(lora.targets)}
    for name, value in own.items():
        if getattr(options, name) and not agrees[name]:
            raise UserError(f"The adapter {options.adapter} has {flag(name)} {value}, and keeps it. Leave that out.")
    return replace(options, lora_rank=lora.rank, lora_alpha=lora.alpha, lora_targets=lora.targets)


def open_model(options: Options, source: Source) -> Opened:
    family, spec = describe(source.config)
    if not options.adapter:
        return Opened(options, source, family, configure(spec, options), None)
    adapter = StoredAdapter(AdapterFolder(options.adapter), family.names, spec)
    options = _adopt(options, adapter)
    return Opened(options, adapter.folder.over(source), family, configure(adapter.spec, options), adapter)
