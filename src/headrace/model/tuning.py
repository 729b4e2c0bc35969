"""Which of a model's weights a run trains, and by what means."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from headrace.model.weight import Adapter, AdapterShape, Lora, TokenRows, Weight


@dataclass(frozen=True, kw_only=True)
class Tuning:
    frozen_sections: frozenset[str] = frozenset()
    frozen_layers: frozenset[int] = frozenset()

    # Under LoRA:
    adapters: Mapping[str, AdapterShape] | None = None  # Those of a stored adapter, by the names of their weights.
    embedding_tokens: tuple[int, ...] = ()  # Their rows are trained. A tied head shares them.
    head_tokens: tuple[int, ...] = ()
    unties: bool = False  # The source's head is its embedding. An adapter changes only the head, so the run has both.

    def freezes(self, weight: Weight) -> bool:
        return weight.section in self.frozen_sections or weight.layer in self.frozen_layers

    def adapter_of(self, weight: Weight, lora: Lora) -> Adapter | None:
        if self.adapters is not None:
            shape = self.adapters.get(weight.name)
        else:
            shape = AdapterShape(lora.rank, lora.alpha) if weight.adaptable and weight.section in lora.targets else None
        return Adapter.of(weight, shape, lora.dropout) if shape else None

    def rows_of(self, weight: Weight) -> TokenRows | None:
        if self.unties and weight.role == "head":  # PEFT keeps their rows tied.
            return self.rows_of(replace(weight, role="embedding"))
        tokens = {"embedding": self.embedding_tokens, "head": self.head_tokens}.get(weight.role)
        return TokenRows.of(weight, tokens) if tokens else None
