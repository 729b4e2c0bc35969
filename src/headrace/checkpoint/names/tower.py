"""The vision tower of a wrapper and whatever joins it to the text model, as transformers builds them.

An export simply copies a folder's tower. This is for sources that have none or an incomplete one, and for images.
"""

import copy
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from headrace.checkpoint.formats.quantized import Readable
from headrace.checkpoint.formats.tensor_files import TYPES, Entry, float_entry
from headrace.checkpoint.names.locate import Shaped, checked
from headrace.errors import UserError, one_line
from headrace.model.families.family import TEXT_MODULES

TowerTensors = Mapping[str, "Readable | RandomTensor"]
_NEEDS_TOWER = "Images need the whole vision tower. Give the model as it was published, or data without images."


def _as_stored(name: str, stored: Container[str]) -> str:
    """The name of a tower's tensor in a source. Mistral publishes it without `model.`."""
    published = name.removeprefix("model.")
    return published if name not in stored and published in stored else name


class Tower:
    """A wrapper's tower, which takes no memory until its values are asked for."""

    def __init__(self, config: Mapping[str, Any], dtype: torch.dtype = torch.float32, attention: str = "eager") -> None:
        try:
            settings = CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(dict(config)))
            with torch.device("meta"):
                self._model = AutoModelForImageTextToText.from_config(
                    settings, dtype=dtype, attn_implementation={"": "eager", "vision_config": attention}
                )
        except Exception as error:  # The config classes validate with several unrelated exception types.
            raise UserError(f"The config describes no valid vision tower. Correct it: {one_line(error)}") from error
        children = {f"model.{name}": module for name, module in self._model.model.named_children()}
        self.modules = {name: module for name, module in children.items() if f"{name}." not in TEXT_MODULES}
        self._for_images = {name: module for name, module in self.modules.items() if "audio" not in name}

    def _tensors(self, modules: Mapping[str, nn.Module] | None = None) -> dict[str, Tensor]:
        states = (module.state_dict(prefix=f"{name}.") for name, module in (modules or self.modules).items())
        return {name: tensor for state in states for name, tensor in state.items()}

    def find(self, tensors: Mapping[str, Shaped], remedy: str) -> list[str]:
        """The names of all its tensors, each of which must be among these."""
        shapes = {_as_stored(name, tensors): tuple(x.shape) for name, x in self._tensors().items()}
        return [checked(name, shape, tensors, lambda _: remedy) for name, shape in shapes.items()]

    @property
    def parameters(self) -> int:
        """The elements of the tensors that images need."""
        return sum(x.numel() for x in self._tensors(self._for_images).values())

    def check(self, stored: TowerTensors) -> None:
        """Refuses a source that lacks a tensor which images need."""
        for name, x in self._tensors(self._for_images).items():
            checked(_as_stored(name, stored), tuple(x.shape), stored, lambda _: _NEEDS_TOWER)

    def load(self, stored: TowerTensors, device: torch.device) -> Any:
        """transformers' model without its head, in which only the modules for images have weights."""
        self.check(stored)
        for module in self._for_images.values():
            module.to_empty(device=device)
            for inner in module.modules():
                if inner._non_persistent_buffers_set:  # RoPE's frequencies are in no file.
                    self._model._init_weights(inner)
        for name, tensor in self._tensors(self._for_images).items():
            source = stored[_as_stored(name, stored)]
            dtype = TYPES[source.entry.dtype]
            tensor.copy_(torch.cat([piece.view(dtype) for piece in source.pieces()]).view(tensor.shape))
        return self._model.model.eval().requires_grad_(False)

    def random(self) -> dict[str, "RandomTensor"]:
        entries = (float_entry(name, x.dtype, tuple(x.shape)) for name, x in self._tensors().items())
        return {entry.name: RandomTensor(entry, self) for entry in entries}

    @cached_property
    def values(self) -> dict[str, Tensor]:
        """The random tensors, which are the same on every rank and in a resumed run."""
        for module in self.modules.values():
            module.to_empty(device="cpu")
        for tensor in self._tensors().values():
            tensor.zero_()
        for module in self._model.modules():
            module._is_hf_initialized = False
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self._model.initialize_weights()
        return self._tensors()


@dataclass(frozen=True)
class RandomTensor:
    entry: Entry
    tower: Tower

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    def pieces(self) -> Iterator[Tensor]:
        yield self.tower.values[self.entry.name].flatten()
