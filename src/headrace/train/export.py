"""The savers of a run's checkpoints and exports (final/, and with LoRA adapter/), and the disk space for them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from headrace.checkpoint.formats.manifest import list_checkpoints
from headrace.checkpoint.names.peft import PeftFormat
from headrace.checkpoint.write.hf_assets import model_card, with_mtp_config, with_untied_config
from headrace.checkpoint.write.lora import AdapterWriter, MergingWriter, PublishedMergingWriter
from headrace.checkpoint.write.publish import check_disk, free_bytes
from headrace.checkpoint.write.saver import Saver, saved_bytes
from headrace.config import Options
from headrace.runtime.storage import Storage
from headrace.train.run_config import RunConfig

ADAPTER = "adapter"
FINAL = "final"


def list_exports(options: Options) -> list[str]:
    """The exports in the order of writing. --no-export keeps the adapter, which is small and all that was learnt."""
    exports = [ADAPTER] if options.adapts else []
    if not options.no_export:
        exports.append(FINAL)
    return exports


def added_checkpoints(saves: int, present: int, limit: int | None) -> tuple[int, int]:
    """The checkpoints added to those `present`, at the peak and at the end. An old one goes after a new one."""
    if not saves or limit is None:
        return saves, saves
    return max(min(saves, limit + 1 - present), 1), min(saves, limit - present)


def _saves_as_best(options: Options, done: int, steps: int) -> int:
    """The number of evaluations after step `done` that may save a checkpoint where --save-steps would not."""
    if not options.keep_best or done >= steps:
        return 0

    def before_the_last(every: int) -> int:
        return (steps - 1) // every - done // every

    evaluates = options.eval_steps or steps
    saves = options.save_steps
    return before_the_last(evaluates) + (-before_the_last(math.lcm(evaluates, saves)) if saves else 1)


def check_space(config: RunConfig, done: int, steps: int, exports: Sequence[Path]) -> list[str]:
    """Refuses a disk that cannot hold all that is on it at one time, from step `done` on. Returns warnings."""
    options = config.options
    dtypes = config.state_dtypes
    folder = Path(options.output_dir)
    sizes = {}
    sizes[FINAL], checkpoint = saved_bytes(config.weights.layout, dtypes)
    if config.model.lora:
        layout = PeftFormat(config.model, config.family.names, dtypes).state_layout
        sizes[ADAPTER], checkpoint = saved_bytes(layout, dtypes)
    every = options.save_steps
    saves = (steps - 1) // every - done // every + 1 if every and done < steps else 0
    present = sum(not path.is_symlink() for path in list_checkpoints(folder))  # Removing a link makes no room.
    # The best stays beside the limit. Of those that are saved only as the best, a new one replaces the one before.
    limit = options.save_total_limit
    as_best = _saves_as_best(options, done, steps)
    most, in_the_end = added_checkpoints(saves + min(as_best, 2), present, limit and limit + options.keep_best)
    in_the_end = min(in_the_end, saves + min(as_best, 1))
    needed = max(most * checkpoint, in_the_end * checkpoint + sum(sizes[path.name] for path in exports))
    parts = [f"{path.name}/" for path in exports]
    if most:
        parts.insert(0, "a checkpoint" if most == 1 else f"{most:,} checkpoints")
    less = "a low --save-total-limit, a larger --save-steps or none, or --no-export" if saves else "--no-export"
    less = f"no --keep-best, {less}" if options.keep_best and most else less
    remedy = f"Make room, choose another --output-dir, or save less ({less})."
    check_disk(folder, needed, f"Writing {' and '.join(parts)} takes", remedy)
    if done < steps and checkpoint > free_bytes(folder):
        return [f"A signal could not save this run: {folder} has no room for a checkpoint ({checkpoint / 1e9:.2f} GB)."]
    return []


def make_savers(
    config: RunConfig, storage: Storage, hf_assets: Mapping[str, bytes], publishes_adapter: bool = True
) -> tuple[Saver, dict[str, Saver]]:
    """The saver of checkpoints, and that of each export. A run `publishes_adapter` before it merges."""
    options = config.options
    layout = config.weights.layout
    world = config.world
    by_session = not publishes_adapter
    card = model_card(config.source, options, is_adapter=False, by_session=by_session)
    if not config.model.lora:
        if config.model.spec.mtp_loss_weight:
            hf_assets = with_mtp_config(hf_assets, config.model.spec, fresh=bool(layout.fresh))
        saver = Saver(storage, layout.with_frozen_untrained(config.dtype), hf_assets, world, card=card)
        return saver, dict.fromkeys(list_exports(options), saver)
    peft = PeftFormat(config.model, config.family.names, storage.dtypes)
    small = peft.hf_assets(None if config.source.bare else options.model, config.source.commit, hf_assets)
    adapter_card = model_card(config.source, options, is_adapter=True, by_session=by_session)
    savers = {
        ADAPTER: Saver(storage, peft.state_layout, small, world, AdapterWriter(storage, peft, world), adapter_card)
    }
    if not options.no_export:
        fingerprint = config.weights.fingerprint
        merging = (
            PublishedMergingWriter(storage, layout, peft, fingerprint, Path(options.output_dir) / ADAPTER, world)
            if publishes_adapter
            else MergingWriter(storage, layout, peft, fingerprint, world)
        )
        merged_files = with_untied_config(hf_assets) if config.model.spec.tuning.unties else hf_assets
        savers[FINAL] = Saver(storage, layout, merged_files, world, merging, card)
    return savers[ADAPTER], savers
