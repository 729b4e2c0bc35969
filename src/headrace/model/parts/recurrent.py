"""What the recurrent layers share: norm, one projection, a short convolution, the recurrence, a gated norm, and out."""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gating import GatedNorm, gated_norm, gated_norm_backward
from headrace.kernels.scan import chunk_scan
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import require
from headrace.model.core.sequence_ops import convolve, convolve_backward, scan
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Weight
from headrace.model.parts.norm import norm_backward, normed_for

_RATE_ROLES = ("log_rates", "step_bias")


class MixerHeads(NamedTuple):
    total: int
    groups: int  # Each has one query and one key for its heads.
    key_dim: int
    value_dim: int

    def check(self) -> None:
        most = chunk_scan.MAX_HEAD_DIM
        require({"Sizes must be positive": min(self) > 0})
        require(
            {
                "A recurrent layer's groups must divide its heads": self.total % self.groups == 0,
                f"Recurrent layers may have a state size up to {most}, not {self.key_dim}": self.key_dim <= most,
                f"Recurrent layers may have a head size up to {most}, not {self.value_dim}": self.value_dim <= most,
            }
        )

    @property
    def addresses(self) -> int:
        """The width of all queries and keys."""
        return 2 * self.groups * self.key_dim

    @property
    def values(self) -> int:
        return self.total * self.value_dim


class Columns(NamedTuple):
    """Where the projection holds each input, and where the taps hold the channels of the first two."""

    addresses: slice
    values: slice
    gate: slice
    rates: slice
    address_taps: slice
    value_taps: slice


class MixerConfig(NamedTuple):
    heads: MixerHeads
    columns: Columns
    delta: (
        bool  # With the delta rule, queries come first, and they and the keys have length 1. Without, keys come first.
    )
    norm: GatedNorm
    eps: float
    residual_scale: float = 1.0


def rate_weights(layer: int | None, heads: int) -> tuple[Weight, Weight]:
    return (
        Weight("log_rates", layer, (heads,), "vector", "A_log"),
        Weight("step_bias", layer, (heads,), "vector", "dt_bias"),
    )


class _Rates(NamedTuple):
    """Autograd's record of the few numbers for each token and head."""

    leaves: list[Tensor]
    decay: Tensor
    strength: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    projected: Tensor
    rates: _Rates
    pull_back: chunk_scan.Backward
    mixed: Tensor
    gated: Tensor
    lora_saved: LoraSaved


class RecurrentStage(Stage):
    cp_support = "exchanges"

    def __init__(self, form: MixerConfig, *weights: Weight) -> None:
        self.form, columns = form, form.columns
        unit = form.heads.key_dim if form.delta else None
        self._convolutions = (
            (columns.addresses, columns.address_taps, ConvEpilogue(True, unit)),
            (columns.values, columns.value_taps, ConvEpilogue(True)),
        )
        super().__init__(*weights)

    @abstractmethod
    def rates(self, x: Tensor, log_rates: Tensor, step_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's decay and strength, from its `Columns.rates`. All are fp32."""

    def arrange(self, projected: Tensor) -> Tensor:
        """Puts the projection's columns in the order of `Columns`."""
        return projected

    def arrange_backward(self, dprojected: Tensor) -> Tensor:
        return dprojected

    def _taps(self, weights: Weights, channels: slice) -> tuple[Tensor, Tensor | None]:
        return weights["taps"][channels, 0], weights["taps_bias"][channels] if "taps_bias" in weights else None

    def _queries_and_keys(self, addresses: Tensor) -> tuple[Tensor, Tensor]:
        first, second = addresses.unflatten(1, (2, self.form.heads.groups, -1)).unbind(1)
        return (first, second) if self.form.delta else (second, first)

    def _record_rates(self, weights: Weights, projected: Tensor, saving: bool) -> _Rates:
        inputs = (projected[:, self.form.columns.rates], *(weights[role] for role in _RATE_ROLES))
        leaves = [x.to(torch.float32, copy=True).requires_grad_() for x in inputs]
        with torch.set_grad_enabled(saving):
            return _Rates(leaves, *self.rates(*leaves))

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        form, hidden = self.form, flow["hidden"]
        lora_saved = LoraSaved(batch)
        normed = normed_for(self.weights["mixer_in"], hidden, weights["attention_norm"], form.eps)
        projected = self.arrange(linear(self.weights["mixer_in"], weights, normed, lora_saved))
        del normed
        addresses, values = (
            convolve(projected[:, columns], *self._taps(weights, channels), batch, finish)
            for columns, channels, finish in self._convolutions
        )
        rates = self._record_rates(weights, projected, tape.saving)
        operands = chunk_scan.ScanInputs(
            *self._queries_and_keys(addresses),
            v=values.unflatten(1, (form.heads.total, -1)),
            log_decay=rates.decay.detach(),
            beta=rates.strength.detach(),
            skip=weights["skip"].to(torch.float32, copy=True) if "skip" in weights else None,
        )
        scale = form.heads.key_dim**-0.5 if form.delta else 1.0
        mixed, pull_back = scan(batch, operands, scale, form.delta, tape.saving)
        mixed = mixed.flatten(1).contiguous()
        gated = gated_norm(mixed, projected[:, form.columns.gate], weights["mixer_norm"], form.norm)
        tape.saved = _Saved(hidden, projected, rates, pull_back, mixed, gated, lora_saved)
        result = linear(self.weights["mixer_out"], weights, gated, lora_saved, onto=hidden, scale=form.residual_scale)
        return {**flow, "hidden": result}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        form, dhidden = self.form, dflow["hidden"]
        saved: _Saved = tape.saved
        dout = dhidden if form.residual_scale == 1 else dhidden * form.residual_scale
        dgated = linear_backward(self.weights["mixer_out"], weights, gradients, dout, saved.gated, saved.lora_saved)
        dprojected = torch.empty_like(saved.projected)
        gate, dgate = saved.projected[:, form.columns.gate], dprojected[:, form.columns.gate]
        dmixed, dnorm = gated_norm_backward(dgated, saved.mixed, gate, weights["mixer_norm"], form.norm, dgate)
        del dgated

        daddresses = dmixed.new_empty(len(dmixed), form.heads.addresses)
        found = saved.pull_back(dmixed.unflatten(1, (form.heads.total, -1)), *self._queries_and_keys(daddresses))
        del dmixed
        rates = saved.rates
        drates, *dsmall = torch.autograd.grad(
            (rates.decay, rates.strength), rates.leaves, (found.log_decay, found.beta)
        )
        dprojected[:, form.columns.rates] = drates
        small = {"mixer_norm": dnorm, "skip": found.skip, **dict(zip(_RATE_ROLES, dsmall, strict=True))}
        for role, gradient in small.items():
            if role in gradients and gradient is not None:
                gradients[role].add(gradient)
        self._convolve_backward(
            weights, gradients, (daddresses, found.v.flatten(1)), saved.projected, dprojected, batch
        )
        del daddresses, found

        normed = normed_for(self.weights["mixer_in"], saved.hidden, weights["attention_norm"], form.eps)
        dprojected = self.arrange_backward(dprojected)
        dnormed = linear_backward(self.weights["mixer_in"], weights, gradients, dprojected, normed, saved.lora_saved)
        dhidden = norm_backward("attention_norm", weights, gradients, dnormed, saved.hidden, form.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def _convolve_backward(
        self, weights: Weights, gradients: Gradients, dys: tuple[Tensor, Tensor], x: Tensor, dx: Tensor, batch: Batch
    ) -> None:
        trained = "taps" in gradients
        for dy, (columns, channels, finish) in zip(dys, self._convolutions, strict=True):
            taps, bias = self._taps(weights, channels)
            if found := convolve_backward(dy, x[:, columns], taps, bias, batch, finish, dx[:, columns], trained):
                gradients["taps"].rows(channels).add(found[0][:, None])
                if bias is not None:
                    gradients["taps_bias"].rows(channels).add(found[1])

    def cost(self, sizes: Sizes) -> StageCost:
        heads, hidden, chunk = self.form.heads, sizes.hidden, chunk_scan.CHUNK
        projected, addresses, values = map(sizes.of, (self.weights["mixer_in"].shape[0], heads.addresses, heads.values))
        states = values * heads.key_dim // chunk
        inverses = sizes.of(heads.total * chunk) * self.form.delta
        squares = sizes.of(heads.groups * chunk) * (1 + self.form.delta)
        rates = sizes.tokens * heads.total * FP32
        products = matmul_cost(self.weights.values(), sizes)
        # The recurrence's products are small, and it takes about twice as long as its traffic alone would.
        walk = addresses + 3 * values + states + 2 * inverses
        walk_back = 4 * addresses + 10 * values + 3 * states + inverses + 2 * squares
        forward = Work(traffic=4 * hidden + 2 * addresses + 5 * values + 2 * walk, kernels=22, transient=hidden)
        backward = Work(
            traffic=6 * hidden + 5 * addresses + 10 * values + 2 * walk_back,
            kernels=45,
            transient=hidden + projected + addresses + 3 * values + states + squares + 12 * rates,
        )
        saved = hidden + projected + addresses + 4 * values + states + inverses + 7 * rates
        if sizes.cp_size > 1:
            own, keys = sizes.own_heads(heads.total), sizes.own_keys(heads.total, heads.groups) * heads.key_dim
            traded = sizes.all_to_all_cost(keys, keys, *[own * heads.value_dim, own * FP32 // sizes.element] * 2)
            forward += traded + sizes.halo(heads.addresses) + sizes.halo(heads.values)
            backward += traded + sizes.halo(heads.addresses, 2) + sizes.halo(heads.values, 2)
            saved += sizes.of(2 * keys) - addresses
        return StageCost(products.forward + forward, products.backward + backward, saved=saved)

    def flops(self, context: float) -> float:
        """Token by token, the state is written and read, and under the delta rule read once more."""
        heads = self.form.heads
        return super().flops(context) + 6 * (2 + self.form.delta) * heads.values * heads.key_dim
