"""Matches a stored adapter to a model. Every tensor finds its place, or the adapter is refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.checkpoint.formats.quantized import Readable, fold_scales
from headrace.checkpoint.formats.tensor_files import FLOAT_TYPES, StoredTensor
from headrace.checkpoint.names.peft import GATES, ROOT, TOKEN_ROWS, configured_path, known_paths, token_rows_path
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.load import read_elements
from headrace.checkpoint.read.lora_merge import LoraMerge
from headrace.config import LORA_TARGETS
from headrace.errors import UserError
from headrace.model.build import Model, build_model
from headrace.model.core.lora import Lora
from headrace.model.core.weight import AdapterShape, Weight
from headrace.model.families.family import Names
from headrace.model.from_options import untied
from headrace.model.spec import Spec

_CPU = torch.device("cpu")
_PIECE = 1 << 22  # elements
_UNTIE_FIRST = (
    " Untie the loaded PEFT model first, or the merge adds that change to the head too: "
    "`table = model.get_input_embeddings().base_layer; table.weight = torch.nn.Parameter(table.weight.clone()); "
    "model.config.tie_word_embeddings = False`."
)


class _Pair(NamedTuple):
    a: StoredTensor
    b: StoredTensor
    shape: AdapterShape


def _load(stored: StoredTensor) -> Tensor:
    values = torch.cat([*stored.pieces()]).view(FLOAT_TYPES[stored.entry.dtype]).view(stored.shape).float()
    if not values.isfinite().all():
        raise UserError(f"The tensor {stored.entry.name} of {stored.file} is not finite. Use an earlier checkpoint.")
    return values


def _stacked(tensors: Sequence[StoredTensor]) -> Tensor:
    return torch.cat([_load(x) for x in tensors])


def _fused_b(stored: StoredTensor, experts: int, grouped: bool) -> Tensor:
    """The experts' B as [E, out, r]."""
    values = _load(stored).flatten(1)
    if grouped:
        return values.unflatten(1, (experts, -1)).transpose(0, 1)
    return values.unflatten(1, (-1, experts)).permute(2, 0, 1)


def _joined_b(experts: Sequence[Sequence[_Pair]], interleaved: bool) -> Tensor:
    """The experts' B from a module for each projection.

    Gate and up have an A each, so together they are an adapter of twice the rank.
    """
    joined = torch.stack([torch.block_diag(*(_load(pair.b) for pair in pairs)) for pairs in experts])
    return joined.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) if interleaved else joined


def _same_values(a: StoredTensor, b: Readable) -> bool:
    """Whether two tensors are equal, as far as the less precise of their dtypes can tell."""
    if a.shape != b.shape or not {a.entry.dtype, b.entry.dtype} <= FLOAT_TYPES.keys():
        return False
    dtype = min((FLOAT_TYPES[x.entry.dtype] for x in (a, b)), key=lambda dtype: dtype.itemsize)
    elements = range(torch.Size(a.shape).numel())
    pieces = (elements[start : start + _PIECE] for start in elements[::_PIECE])
    return all(torch.equal(*(torch.cat([*read_elements(x, piece)]).to(dtype) for x in (a, b))) for piece in pieces)


class StoredAdapter:
    """An adapter's tensors, matched to a model's weights.

    `spec` is the model's with this adapter in its tuning, and `lora` has the adapter's usual rank and alpha.
    """

    def __init__(self, folder: AdapterFolder, names: Names, spec: Spec) -> None:
        self.folder = folder
        self.names = names
        self._settings = folder.settings
        self._base = spec
        self._unmatched = {name.removeprefix(ROOT): x for name, x in folder.tensors.items()}
        self._readers: dict[str, Callable[[], Tensor]] = {}  # by the names of the weights that LoRA adds
        self._shapes: dict[str, AdapterShape] = {}
        self._copies: dict[str, StoredTensor] = {}  # of the base's tables, by role
        weights = build_model(untied(spec), 1, 0.0, _CPU).weights
        self.possible_targets = {weight.section for weight in weights if weight.adaptable}
        self._refuse_embedding_adapter()
        lacking = [path for weight in weights if weight.adaptable for path in self._match(weight)]
        for weight in weights:
            if weight.role in GATES:
                self._match_gate(weight)
        tokens = {weight.role: self._match_table(weight) for weight in weights if weight.kind == "table"}
        self._refuse_leftovers(weights)
        if lacking or not self._shapes:
            raise self._wrong_model(f"it has no tensors for {lacking[0] if lacking else 'any module'}")
        if spec.head.tied and tokens["head"] not in ((), tokens["embedding"]):
            raise self._unsupported("has other `trainable_token_indices` for the head than for the tied embedding")

        spec = untied(spec) if "head" in self._shapes else spec
        in_head = () if self._base.head.tied else tokens["head"]
        tuning = replace(spec.tuning, adapters=self._shapes, embedding_tokens=tokens["embedding"], head_tokens=in_head)
        self.spec = replace(spec, tuning=tuning)
        sections = {weight.section for weight in weights if weight.name in self._shapes}
        rank, alpha, _ = self._settings.shape()
        self.lora = Lora(rank, alpha, tuple(target for target in LORA_TARGETS if target in sections))

    def _wrong_model(self, why: str) -> UserError:
        base = self._settings.values.get("base_model_name_or_path")
        remedy = f"Give the model that it was trained on{f', which it names as {base}' if base else ''}."
        return UserError(f"The adapter {self.folder.name} is for another model: {why}. {remedy}")

    def _unsupported(self, what: str) -> UserError:
        return UserError(f"The adapter {self.folder.name} {what}, which is not supported. {self._settings.remedy}")

    def _refuse_embedding_adapter(self) -> None:
        module = next((name.partition(".lora_")[0] for name in self._unmatched if ".lora_embedding_" in name), None)
        if module is None:
            return
        tying = " for `ensure_weight_tying`" if self._settings.values.get("ensure_weight_tying") else ""
        message = f"The adapter {self.folder.name} adapts {module}{tying}, which is not supported. "
        raise UserError(message + self._settings.remedy + (_UNTIE_FIRST if self._base.head.tied else ""))

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._unmatched.pop(name, None)
        if stored is None:
            raise self._wrong_model(f"it has no tensor {name}")
        if stored.shape != shape:
            raise self._wrong_model(f"its tensor {name} is {list(stored.shape)}, where this model needs {list(shape)}")
        if stored.entry.dtype not in FLOAT_TYPES:
            raise self._unsupported(f"holds {name} as {stored.entry.dtype}")
        return stored

    def _has(self, module: str) -> bool:
        return any(f"{module}.lora_{letter}.weight" in self._unmatched for letter in "AB")

    def _take_pair(self, module: str, path: str, outputs: int, inputs: int) -> _Pair:
        shape = self._settings.shape(path)
        a = self._take(f"{module}.lora_A.weight", (shape.rank, inputs))
        return _Pair(a, self._take(f"{module}.lora_B.weight", (outputs, shape.rank)), shape)

    def _one_shape(self, pairs: Sequence[_Pair], paths: Sequence[str]) -> AdapterShape:
        if len({pair.shape for pair in pairs}) > 1:
            pattern = "rank_pattern" if len({pair.shape.rank for pair in pairs}) > 1 else "alpha_pattern"
            raise self._unsupported(f"has a `{pattern}` that differs among {', '.join(paths)}")
        return pairs[0].shape

    def _register(self, weight: Weight, shape: AdapterShape, a: Callable[[], Tensor], b: Callable[[], Tensor]) -> None:
        self._shapes[weight.name] = shape
        self._readers |= {f"{weight.name}_a": a, f"{weight.name}_b": b}

    def _match(self, weight: Weight) -> list[str]:
        """Takes the weight's tensors. Returns what the config adapts and the file lacks."""
        spellings = known_paths(weight, self.names)
        if weight.kind != "experts":
            paths = next((paths for paths in spellings if any(map(self._has, paths))), spellings[0])
            return self._match_dense(weight, paths)
        if not any(
            self._match_per_expert(weight, x) if "{e}" in x[0] else self._match_fused(weight, x[0]) for x in spellings
        ):
            named = self._settings.covers_all_layers and self._settings.names_parameter(spellings[0][0])
            return spellings[0] if named else []
        return []

    def _in_config(self, path: str, weight: Weight) -> str:
        renamed = configured_path(path, weight, self.names)
        return path if self._settings.names_module(renamed, weight.layer) is False else renamed

    def _match_dense(self, weight: Weight, paths: list[str]) -> list[str]:
        heights, inputs = weight.sides
        configured = {x: self._in_config(x, weight) for x in paths}
        named = {x: self._settings.names_module(configured[x], weight.layer) for x in paths}
        present = {path: height for path, height in zip(paths, heights, strict=True) if self._has(path)}
        unnamed = [path for path in present if named[path] is False]
        if unnamed:
            raise UserError(
                f"{self.folder.name} has tensors for {unnamed[0]}, which its config leaves out. Correct that."
            )
        pairs = [self._take_pair(path, configured[path], height, inputs) for path, height in present.items()]
        if pairs:
            skipped = tuple(number for number, path in enumerate(paths) if path not in present)
            a = partial(_stacked, [x.a for x in pairs])
            b = partial(_stacked, [x.b for x in pairs])
            self._register(weight, self._one_shape(pairs, paths)._replace(skipped=skipped), a, b)
        return [path for path in paths if named[path] and path not in present]

    def _match_gate(self, weight: Weight) -> None:
        """Takes the tensors of a router or a shared gate.

        PEFT adapts a router as a module or as a parameter, depending on the family and on transformers' release.
        """
        path = next((path for (path,) in known_paths(weight, self.names) if self._has(path)), None)
        if path is None:
            return
        if self._settings.names_parameter(f"{path}.weight"):
            pair = self._take_pair(path, f"{path}.weight", *weight.shape)
            self._register(weight, pair.shape, partial(_load, pair.a), partial(_load, pair.b))
        else:
            self._match_dense(weight, [path])

    def _match_fused(self, weight: Weight, path: str) -> bool:
        """Takes the tensors of fused experts, and says whether there were any.

        PEFT wraps the experts' module once for each parameter. Where FC2 has a wrapper too, FC1's is inside.
        """
        module = path.rpartition(".")[0]
        (outputs,), inputs = weight.sides
        experts = weight.shape[0]
        if weight.role == "fc1" and self._has(f"{module}.base_layer"):
            module += ".base_layer"
        elif not self._has(module) or (weight.role == "fc1" and not self._settings.names_parameter(path)):
            return False
        shape = self._settings.shape(path)
        layouts_differ = experts > 1 and shape.rank > 1
        grouped = layouts_differ and self._settings.groups_by_expert(path)
        a = self._take(f"{module}.lora_A.weight", (experts * shape.rank, inputs))
        b_name = f"{module}.lora_B.weight"
        b_shape = [outputs, experts * shape.rank]
        if (grouped or not layouts_differ) and b_name in self._unmatched and len(self._unmatched[b_name].shape) == 3:
            b_shape = [outputs, experts, shape.rank]  # Unsloth saves a grouped B so, which keeps PEFT from loading it.
        b = self._take(b_name, tuple(b_shape))
        self._register(weight, shape, partial(_load, a), partial(_fused_b, b, experts, grouped))
        return True

    def _match_per_expert(self, weight: Weight, paths: list[str]) -> bool:
        """Takes a module for each projection of each expert, as transformers 4 and the servers have them."""
        (outputs,), inputs = weight.sides
        count = len(paths)
        modules = [[path.format(e=expert) for path in paths] for expert in range(weight.shape[0])]
        present = [self._has(module) for own in modules for module in own]
        if not any(present):
            return False
        if not all(present[:count]):
            raise self._unsupported(f"adapts only some of {', '.join(paths).format(e='N')}")
        experts = [[self._take_pair(module, module, outputs // count, inputs) for module in own] for own in modules]
        pairs = [pair for own in experts for pair in own]
        rank, alpha, _ = self._one_shape(pairs, [path.format(e="N") for path in paths])
        b = partial(_joined_b, experts, self._base.interleaves_experts and count > 1)
        self._register(weight, AdapterShape(count * rank, count * alpha), partial(_stacked, [x.a for x in pairs]), b)
        return True

    def _match_table(self, table: Weight) -> tuple[int, ...]:
        """Returns the tokens that have rows. PEFT also saves the whole tables where it adapts one."""
        paths = [path for (path,) in known_paths(table, self.names)]
        for name in (path + ending for path in paths for ending in (".weight", ".base_layer.weight")):
            if name in self._unmatched:
                self._copies[table.role] = self._unmatched.pop(name)
        paths = [token_rows_path(path, table.name in self._shapes) for path in paths]
        path = next((path for path in paths if path + TOKEN_ROWS in self._unmatched), paths[0])
        tokens = self._settings.tokens(path, is_embedding=table.role == "embedding")
        outside = [token for token in tokens if not 0 <= token < table.shape[0]]
        if outside:
            raise self._wrong_model(f"it trains the token {outside[0]}, and this model has {table.shape[0]}")
        if tokens and not (table.role == "head" and self._base.head.tied):
            self._readers[f"{table.role}_rows"] = partial(
                _load, self._take(path + TOKEN_ROWS, (len(tokens), table.shape[1]))
            )
        return tokens

    def _refuse_leftovers(self, weights: Sequence[Weight]) -> None:
        if not self._unmatched:
            return
        name = min(self._unmatched)
        module = name.partition(".lora_")[0].removesuffix(".base_layer")
        if ".lora_" in name and any(module in paths for weight in weights for paths in known_paths(weight, self.names)):
            raise self._unsupported(f"adapts {module}")
        raise self._wrong_model(f"its tensor {name} has no place in this text model")

    @property
    def needs_base(self) -> bool:
        """Whether the adapter's meaning depends on the values in the base's tables."""
        return bool(self._copies or self.spec.tuning.embedding_tokens or self.spec.tuning.head_tokens)

    def check_base(self, model: str, stored: Mapping[str, StoredTensor] | None, seed: int | None = None) -> None:
        """Runs the checks that need the base model's tensors. A bare config has none."""
        self.folder.check_origin(model, stored, seed)
        for role, copy in self._copies.items():
            own = self.find_table(role, stored or {})
            if own is None or not _same_values(copy, own):
                raise self._unsupported(f"brings its own {copy.entry.name}, with other values than the model's")

    def find_table(self, role: str, stored: Mapping[str, StoredTensor]) -> Readable | None:
        """The base's embedding or head, dequantised if the source has it quantised."""
        roles = (role, "embedding", "head") if self._base.head.tied else (role,)
        names = [name for each in roles for (name,) in self.names[each]]
        modules = tuple(name.removesuffix("weight") for name in names)
        quantized = bool(getattr(self._base.config, "quantization_config", None))
        tables = fold_scales({name: x for name, x in stored.items() if name.startswith(modules)}, quantized)
        return next((tables[name] for name in names if name in tables), None)

    def values(self, added: Weight) -> Tensor:
        """The values of a weight that LoRA adds, flat and in fp32.

        A run may have further token rows, which come after these.
        """
        read = self._readers.get(added.name)
        return read().flatten() if read else torch.empty(0)

    def read(self, added: Weight) -> Tensor:
        """The values of a weight that LoRA adds to `model`, in that weight's shape."""
        return self.values(added).view(added.shape)

    @cached_property
    def model(self) -> Model:
        return build_model(self.spec, 1, 0.0, _CPU, self.lora)

    def merges(self, fingerprint: str | None) -> dict[str, Callable[[], LoraMerge]]:
        """The merge for each adapted weight of the base with that fingerprint, by the weight's name.

        Each entry reads its adapter only when it is called.
        """
        return {x.name: partial(LoraMerge, x, self.read, fingerprint) for x in self.model.weights if x.additions}
