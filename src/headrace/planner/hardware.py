"""A GPU and its links, as the simulator sees them. The figures and their sources are in hardware.yaml."""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import yaml

from headrace.errors import UserError, one_line

Link = Literal["nvlink", "network"]


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A GPU's figures. Each is for one GPU, and links are counted in one direction."""

    name: str
    bf16_tflops: float
    memory_gib: float
    memory_gb_per_s: float
    gpus_per_node: int
    gpus_per_nvlink_domain: int
    nvlink_gb_per_s: float
    network_gb_per_s: float

    host_gib: float
    host_in_gb_per_s: float
    host_out_gb_per_s: float
    host_both_gb_per_s: float
    dense_efficiency: float
    grouped_efficiency: float
    attention_efficiency: float
    fp8_efficiency: float
    memory_efficiency: float
    link_efficiency: float
    kernel_latency_us: float
    collective_latency_us: float
    nvlink_latency_us: float
    network_latency_us: float
    reserved_gib: float
    nccl_reserved_gib: float
    nccl_communicator_gib: float = 0
    nccl_peer_gib: float = 0
    unified_memory: bool = False
    has_fp8: bool = True

    def reserved_bytes(self, ranks: int) -> int:
        """The GPU memory that neither a tensor nor a communicator accounts for."""
        nccl_gib = self.nccl_reserved_gib if ranks > 1 else 0
        return int((self.reserved_gib + nccl_gib) * 2**30)

    def link_rate(self, link: Link) -> float:
        """A link's usable rate, in bytes a second."""
        return {"nvlink": self.nvlink_gb_per_s, "network": self.network_gb_per_s}[link] * 1e9 * self.link_efficiency

    def ranks_per_node(self, ranks: int) -> int:
        """The ranks on each node. A job takes as few nodes as it can while each has the same number."""
        return max(size for size in range(1, min(ranks, self.gpus_per_node) + 1) if ranks % size == 0)

    def ranks_per_domain(self, ranks: int) -> int:
        """The ranks in each NVLink domain. A job fills them evenly: 256 ranks take 64 GPUs in four racks of 72."""
        node = self.ranks_per_node(ranks)
        nodes = min(ranks // node, self.gpus_per_nvlink_domain // self.gpus_per_node)
        return node * max(count for count in range(1, nodes + 1) if ranks % (count * node) == 0)


_FIGURES = {field.name: field.type for field in dataclasses.fields(Hardware) if field.name != "name"}


@functools.cache
def _read_table() -> dict[str, Any]:
    return dict(yaml.safe_load(resources.files("headrace.planner").joinpath("hardware.yaml").read_bytes()))


def words_of(name: str) -> list[str]:
    return re.split(r"[ _-]+", name.lower())


def recognise(device_name: str) -> str | None:
    """The entry for a GPU that CUDA calls so. It goes by whole words, since an L40 is no L4 and an A1000 no A100."""
    words = set(words_of(device_name))
    words |= {word[1:] for word in words & {"gh200", "gb200"}}  # Each is that GPU beside a Grace CPU.
    return max((name for name in _read_table()["gpus"] if words.issuperset(words_of(name))), key=len, default=None)


def load_hardware(name: str) -> Hardware:
    """The hardware for `name`, which is an entry of hardware.yaml or the path of a file that holds one."""
    table = _read_table()
    built_in = {"".join(words_of(known)): entry for known, entry in table["gpus"].items()}
    entry = built_in.get("".join(words_of(name))) or _read_entry(name, list(table["gpus"]))
    figures = table["common"] | entry
    unknown = [str(key) for key in figures if key not in _FIGURES]
    if unknown:
        raise UserError(f"{name} has the unknown key `{unknown[0]}`. The keys are {', '.join(_FIGURES)}.")
    missing = [key for key in _FIGURES if key not in figures]
    if missing:
        raise UserError(f"{name} lacks {', '.join(missing)}. Add a `key: number` line for each.")
    hardware = Hardware(name=name, **{key: _figure(name, key, value) for key, value in figures.items()})
    if hardware.gpus_per_nvlink_domain % hardware.gpus_per_node:
        raise UserError(
            f"{name}: an NVLink domain is made of whole nodes. Make `gpus_per_nvlink_domain` a multiple of "
            "`gpus_per_node`. Without NVLink, make them equal and give the rate of PCIe as `nvlink_gb_per_s`."
        )
    if hardware.reserved_gib >= hardware.memory_gib:
        raise UserError(f"{name}: `reserved_gib`, {hardware.reserved_gib}, takes all of `memory_gib`. Reserve less.")
    return hardware


def _read_entry(name: str, known: list[str]) -> dict[Any, Any]:
    try:
        entry = yaml.safe_load(Path(name).expanduser().read_bytes())
    except OSError as error:
        raise UserError(
            f"--hardware {name} is no known GPU, and cannot be read as a file: {error.strerror}. "
            f"Choose from {', '.join(known)}, or give a YAML file."
        ) from error
    except (yaml.YAMLError, ValueError) as error:  # An impossible date is a ValueError.
        raise UserError(f"{name} is not valid YAML. Correct it here: {one_line(error)}") from error
    if not isinstance(entry, dict):
        raise UserError(f"{name} describes no hardware. Write one `key: number` on each line, as in `memory_gib: 80`.")
    return entry


def _figure(name: str, key: str, value: Any) -> Any:
    if _FIGURES[key] is bool:
        if not isinstance(value, bool):
            raise UserError(f"{name}: `{key}` cannot be {value!r}. Give true or false.")
        return value
    try:
        number = float(str(value))  # YAML reads `1e3` as text.
    except ValueError:
        number = math.nan
    if _FIGURES[key] is int:
        valid = number >= 1 and number.is_integer()
        wanted = "a whole number, at least 1"
    elif key.endswith("_efficiency"):
        valid = 0 < number <= 1
        wanted = "a fraction above 0, at most 1"
    elif key.endswith(("_us", "reserved_gib")) or key.startswith("nccl_"):
        valid = 0 <= number < math.inf
        wanted = "a number, at least 0"
    else:
        valid = 0 < number < math.inf
        wanted = "a number above 0"
    if not valid:
        raise UserError(f"{name}: `{key}` cannot be {value!r}. Give {wanted}.")
    return int(number) if _FIGURES[key] is int else number
