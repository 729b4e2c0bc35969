"""Which weights `--quantize fp8` may store as blocks, so that vLLM and transformers load the result."""

from collections.abc import Sequence

from headrace.checkpoint.convert.row_reader import BLOCK
from headrace.model.core.weight import Weight

# vLLM makes one module of each pair, and a module has one precision.
_FUSED_WITH = {"fc1": "fc2", "fc2": "fc1", "q_down": "kv_down", "kv_down": "q_down"}


def is_projection(weight: Weight) -> bool:
    """Whether block FP8 applies to it: attention, MLPs and experts, but no embedding, head, router or MTP input."""
    return weight.is_projection and not weight.role.startswith("mtp_")


def _fits_blocks(weight: Weight) -> bool:
    rows, columns = weight.shape[-2:]
    if columns % BLOCK:  # vLLM quantises the inputs in whole groups.
        return False
    if weight.parts[1:] or weight.role == "q_down":  # It stacks the next projection's scales below these.
        return not any(part % BLOCK for part in weight.parts or (rows,))
    # transformers 5.17 takes a block's height to be the rows over the scales, wherever that divides.
    blocks = -(-rows // BLOCK)
    return blocks == 1 or rows % BLOCK == 0 or rows % blocks != 0


def choose_blocked(weights: Sequence[Weight]) -> set[str]:
    """By their names."""
    projections = [weight for weight in weights if is_projection(weight)]
    plain = {(weight.layer, weight.role) for weight in projections if not _fits_blocks(weight)}
    # transformers' Mamba2 kernel takes the output projection's values without their scales.
    plain |= {(x.layer, role) for x in weights if x.role == "skip" for role in ("mixer_in", "mixer_out")}
    plain |= {(layer, _FUSED_WITH[role]) for layer, role in plain if role in _FUSED_WITH}
    return {weight.name for weight in projections if (weight.layer, weight.role) not in plain}
