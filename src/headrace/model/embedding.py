"""The first stage: token ids to the residual stream, and the RoPE angles that all layers share."""

from headrace.kernels.embedding import embedding_backward
from headrace.model.lora import declare
from headrace.model.rotary import Rotary
from headrace.model.spec import Lora, Spec
from headrace.model.stage import Batch, Flow, Gradients, Tally, Tape, Weight, Weights


class Embedding:
    def __init__(self, spec: Spec, rotary: Rotary, lora: Lora | None) -> None:
        self.spec, self.rotary = spec, rotary
        shape = (spec.vocab_size, spec.hidden_size)
        self.weights = declare(lora, Weight("embedding", None, shape, zero_row=spec.pad_token, chain="dense"))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, tally: Tally) -> Flow:
        hidden = weights["embedding"].index_select(0, batch.tokens)
        if self.spec.embedding_scale != 1:
            hidden *= self.spec.embedding_scale
        cos, sin = self.rotary(batch.positions, batch.lengths)
        return {"hidden": hidden, "cos": cos, "sin": sin, **({"embedded": hidden} if self.spec.mtp_loss_weight else {})}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        if (gradient := gradients.get("embedding")) is None:
            return {}
        if not gradient.accumulate:
            gradient.buffer.zero_()
        skipped = batch.lengths.flatten() == 0
        if self.spec.pad_token is not None:
            skipped |= batch.tokens == self.spec.pad_token
        tokens = batch.tokens.masked_fill(skipped, -1)
        dhidden = dflow["hidden"] + dflow["embedded"] if "embedded" in dflow else dflow["hidden"]
        embedding_backward(dhidden, tokens, gradient.buffer, self.spec.embedding_scale)
        return {}
