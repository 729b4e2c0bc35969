"""What the fork server imports, so that no rank or program that is forked from it has to."""

import atexit
import gc
import importlib
import logging

from transformers import CONFIG_MAPPING

from headrace.planner.hardware import load_hardware
from tests.process import speed_up
from tests.tiny import MODELS

_MODULES = [
    "headrace.api.functions",
    "headrace.api.session",
    "headrace.train.evaluate",
    "headrace.train.run",
    "numpy.ma",  # for `np.median`
    "torch._inductor.config",  # `torch.use_deterministic_algorithms` imports it, and with it the whole compiler.
    "torch.distributed.run",
    "transformers.modeling_utils",
]

speed_up()
logging.disable(logging.WARNING)  # What these imports log would land in the output of whichever test came first.
for _name in _MODULES:
    importlib.import_module(_name)
for _config in MODELS.values():
    CONFIG_MAPPING[_config["model_type"]]  # It imports the family's config class.
logging.disable(logging.NOTSET)
load_hardware("h100")  # It parses the table of GPUs once.
gc.freeze()  # A collection in a fork would copy every page that it walks.
atexit.register(gc.unfreeze)  # Triton reports whatever is left at the exit as a leak.
