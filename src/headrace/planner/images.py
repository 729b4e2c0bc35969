"""The cost of images: the frozen tower's weights, its work before each step, and the features that it leaves."""

from dataclasses import dataclass

from headrace.base.cost import Work
from headrace.model.core.costs import FP32
from headrace.model.spec import Spec

_KERNELS_PER_LAYER = 14


@dataclass(frozen=True)
class ImageCosts:
    """What images add on one rank. The defaults are those of a run on text."""

    weights: int = 0  # bytes, as are the next two
    workspace: int = 0  # of the tower, which cannot use the memory of the step's graph
    features: int = 0  # for a micro-batch
    work: Work = Work()  # for a micro-batch


def image_costs(spec: Spec, tokens: int, element: int) -> ImageCosts:
    """The costs with micro-batches of so many tokens on a rank, and values of `element` bytes."""
    vision = spec.vision
    images = spec.images
    if vision is None or images is None:
        return ImageCosts()
    tower = vision.tower
    levels = 1 + vision.deepstack_layers
    hidden = spec.hidden_size * element
    mlp = tower.mlp_width * (3 if tower.gated else 2)
    context = tower.tile_patches or images.largest * tower.patches  # the patches that see each other

    at_once = max(tower.features_at_once, images.largest)
    # The MLP's tensors cannot reuse the blocks of those in fp32, in which positions are interpolated.
    of_patch = (mlp + 6 * tower.width) * element + 8 * tower.width * FP32 + tower.masked * context * (element + 1)
    workspace = at_once * (tower.patches * of_patch + 3 * levels * hidden)

    patches = tokens * images.share * tower.patches * tower.layers
    work = Work(
        dense=2 * patches * tower.width * (4 * tower.width + mlp),
        attention=4 * patches * context * tower.width,
        traffic=patches * (mlp + 14 * tower.width) * element + 6 * levels * tokens * hidden,
        kernels=round(patches / (at_once * tower.patches) * _KERNELS_PER_LAYER),
    )
    return ImageCosts(images.parameters * element, workspace, tokens * levels * hidden, work)
