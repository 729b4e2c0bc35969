"""The check that a teacher can see the student's images, whose pixels and tokens it takes as they are."""

import numpy as np
import PIL.Image

from headrace.errors import UserError
from headrace.train.model_source import image_reader
from headrace.train.run_config import RunConfig

_REMEDY = "Give a teacher of the model's own series, or data without images."


def check_sees_alike(teacher: RunConfig, student: RunConfig) -> None:
    """Refuses a teacher that would make other pixels or tokens of a test image than the student does."""
    theirs, own = (image_reader(x.source, x.model.spec, student.options) for x in (teacher, student))
    if theirs is None or own is None:
        raise UserError(f"It takes no images, and the data has some. {_REMEDY}")
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 160, 3), dtype=np.uint8))
    first, second = ({"ids": x.processor.layout(image).ids, **x.processor.pixels(image)} for x in (theirs, own))
    if first.keys() != second.keys() or not all(np.array_equal(first[name], second[name]) for name in first):
        raise UserError(f"Its image processor differs from the model's, so it would misread the images. {_REMEDY}")
