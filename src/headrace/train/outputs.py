"""What a run saves: checkpoints and final/, and with LoRA also adapter/."""

from collections.abc import Mapping
from pathlib import Path

from headrace.checkpoint import mtp
from headrace.checkpoint.adapter import PeftFormat
from headrace.checkpoint.adapter_writer import AdapterWriter
from headrace.checkpoint.merge import MergingWriter
from headrace.checkpoint.publish import check_disk
from headrace.checkpoint.saver import Saver, saved_bytes
from headrace.config import Options
from headrace.runtime.storage import Storage
from headrace.train.setup import Setup

ADAPTER, FINAL = "adapter", "final"


def list_exports(options: Options) -> list[str]:
    """In the order of writing. The adapter is small and is all that was learnt, so --no-export does not drop it."""
    return [ADAPTER] * bool(options.lora_rank) + [FINAL] * (not options.no_export)


def check_room(setup: Setup, will_step: bool) -> None:
    options, dtypes = setup.options, setup.dtypes(setup.options.optimizer_state)
    exports = {}
    exports[FINAL], checkpoint = saved_bytes(setup.layout, dtypes)
    if setup.model.lora:
        layout = PeftFormat(setup.model, setup.family.names, dtypes).state_layout
        exports[ADAPTER], checkpoint = saved_bytes(layout, dtypes)
    sizes = {"a checkpoint": checkpoint} if options.save_steps and will_step else {}
    sizes |= {f"{name}/": exports[name] for name in list_exports(options)}
    remedy = "Make room, choose another --output-dir, or save less (no --save-steps, or --no-export)."
    check_disk(Path(options.output_dir), sum(sizes.values()), f"Writing {' and '.join(sizes)} takes", remedy)


def make_savers(setup: Setup, storage: Storage, companions: Mapping[str, bytes]) -> tuple[Saver, dict[str, Saver]]:
    """The saver of checkpoints, and that of each export."""
    options, layout, world = setup.options, setup.layout, setup.world
    if not setup.model.lora:
        if setup.model.spec.mtp_loss_weight:
            companions = mtp.announce(companions, setup.model.spec, fresh=bool(layout.fresh))
        saver = Saver(storage, layout.with_frozen_untrained(), companions, world)
        return saver, dict.fromkeys(list_exports(options), saver)
    peft = PeftFormat(setup.model, setup.family.names, storage.dtypes)
    small = peft.companions(None if setup.source.bare else options.model, companions)
    savers = {ADAPTER: Saver(storage, peft.state_layout, small, world, AdapterWriter(storage, peft, world))}
    if not options.no_export:
        merging = MergingWriter(storage, layout, peft, Path(options.output_dir) / ADAPTER, world)
        savers[FINAL] = Saver(storage, layout, companions, world, merging)
    return savers[ADAPTER], savers
