"""The names under which adapters from other trainers, and those for servers, have a weight's modules."""

from headrace.checkpoint.names.naming import layer_prefixes, per_expert_spellings
from headrace.model.core.weight import Weight
from headrace.model.families.family import TEXT_MODULE, Names

_Leaves = dict[str, tuple[str, ...]]
# For families that are only published fused. The first are those that vLLM loads, and adapters are read under both.
_USUAL: _Leaves = {"fc1": ("gate_proj", "up_proj"), "fc2": ("down_proj",)}
_MIXTRAL: _Leaves = {"fc1": ("w1", "w3"), "fc2": ("w2",)}


def _modules(spelling: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name.removesuffix(".weight") for name in spelling)


def _under_experts(role: str, names: Names, leaves: _Leaves) -> tuple[str, ...]:
    parent = names[role][-1][0].rpartition(".")[0]
    return tuple(f"{parent}.{{e}}.{leaf}" for leaf in leaves[role])


def expert_modules(role: str, names: Names) -> tuple[str, ...]:
    """Within a layer, with `{e}` for the expert."""
    if published := per_expert_spellings(names):
        return _modules(published[role])
    return _under_experts(role, names, _USUAL)


def published_modules(weight: Weight, names: Names) -> list[str]:
    prefix = "" if weight.layer is None else layer_prefixes(names)[0].format(n=weight.layer)
    own = expert_modules(weight.role, names) if weight.kind == "experts" else _modules(names[weight.role][0])
    return [prefix + name for name in own]


def known_paths(weight: Weight, names: Names) -> list[list[str]]:
    """Every spelling of its modules, or of its fused experts. That of today's transformers comes first.

    An adapter for a wrapper may have been trained on the text-only class.
    """
    prefixes = [""] if weight.layer is None else [x.format(n=weight.layer) for x in reversed(layer_prefixes(names))]
    spellings = [_modules(spelling) for spelling in reversed(names[weight.role])]
    if weight.kind == "experts":
        spellings += [expert_modules(weight.role, names), _under_experts(weight.role, names, _MIXTRAL)]
    whole = [[prefix + name for name in spelling] for prefix in prefixes for spelling in spellings]
    return whole + [[x.replace(TEXT_MODULE, "model.") for x in paths] for paths in whole if TEXT_MODULE in paths[0]]
