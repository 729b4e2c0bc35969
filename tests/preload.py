"""What the fork server imports, so that no rank or program that is forked from it has to."""

import gc
import importlib

from tests.process import speed_up

_MODULES = [
    "pytest",
    "tests.tiny",
    "headrace.api.functions",
    "headrace.api.session",
    "torch._inductor.config",  # `torch.use_deterministic_algorithms` imports it, and with it the whole compiler.
    "torch.distributed.run",
    "transformers.modeling_utils",
]

gc.disable()
for _name in _MODULES:
    importlib.import_module(_name)
gc.freeze()  # A collection in a fork would copy every page that it walks.
gc.enable()
speed_up()
