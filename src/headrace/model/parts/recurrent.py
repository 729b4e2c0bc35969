"""The mixer that Mamba2 and Gated DeltaNet share: norm, projection, short convolution, scan, gated norm, and output."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.base.cost import StageCost, Work
from headrace.kernels.basic.gating import GatedNorm, gated_norm, gated_norm_backward
from headrace.kernels.scan import chunk_scan
from headrace.kernels.scan.causal_conv import ConvEpilogue
from headrace.model.core.batch import Batch, LossSums
from headrace.model.core.cache import CacheShape
from headrace.model.core.cached_ops import convolve_cached, scan_cached
from headrace.model.core.costs import FP32, Sizes, matmul_cost
from headrace.model.core.linear import linear, linear_backward, output_linear
from headrace.model.core.lora import LoraSaved
from headrace.model.core.part import require
from headrace.model.core.sequence_ops import convolve, convolve_backward, scan
from headrace.model.core.stage import Flow, Gradients, Stage, Tape, Weights
from headrace.model.core.weight import Weight
from headrace.model.parts.norm import mixer_input, mixer_input_backward

_DECAY_ROLES = ("log_rates", "step_bias")  # A_log and dt_bias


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
    def qk(self) -> int:
        """The width of all queries and keys."""
        return 2 * self.groups * self.key_dim

    @property
    def values(self) -> int:
        return self.total * self.value_dim


class Columns(NamedTuple):
    """The columns of each input in the projection, and the convolution's channels for the first two."""

    qk: slice
    values: slice
    gate: slice
    dt: slice  # Under the delta rule, beta's logits and then dt.
    qk_channels: slice
    value_channels: slice


class MixerConfig(NamedTuple):
    heads: MixerHeads
    columns: Columns
    delta: bool  # With the delta rule, q comes before k and both are L2-normalised. Without, k comes first.
    norm: GatedNorm
    eps: float
    residual_scale: float = 1.0
    bare: bool = False


def decay_weights(layer: int | None, heads: int) -> tuple[Weight, Weight]:
    """The weights A_log and dt_bias, under their stored roles."""
    return (
        Weight("log_rates", layer, (heads,), "vector", "A_log"),
        Weight("step_bias", layer, (heads,), "vector", "dt_bias"),
    )


class _Decay(NamedTuple):
    """Autograd's graph of the decay and beta, which are a few numbers for each token and head."""

    leaves: list[Tensor]
    log_decay: Tensor
    beta: Tensor


class _Saved(NamedTuple):
    hidden: Tensor
    projected: Tensor
    decay: _Decay
    scan_backward: chunk_scan.Backward | None  # None while sampling
    out: Tensor
    gated: Tensor
    lora_saved: LoraSaved


class RecurrentStage(Stage):
    cp_support = "exchanges"

    def __init__(self, config: MixerConfig, *weights: Weight) -> None:
        self.config = config
        columns = config.columns
        unit = config.heads.key_dim if config.delta else None
        self._convolutions = (
            (columns.qk, columns.qk_channels, ConvEpilogue(True, unit)),
            (columns.values, columns.value_channels, ConvEpilogue(True)),
        )
        super().__init__(*weights)
        heads = config.heads
        taps = self.weights["taps"]
        self._cached_inputs = (
            CacheShape("qk inputs", taps.layer, (heads.qk,), latest=taps.shape[2]),
            CacheShape("value inputs", taps.layer, (heads.values,), latest=taps.shape[2]),
        )
        state = (heads.total, heads.value_dim, heads.key_dim)
        self._cached_state = CacheShape("state", taps.layer, state, latest=1, fp32=True)

    @abstractmethod
    def decay_and_beta(self, x: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's log decay and beta, from its `Columns.dt`. All are fp32."""

    def reorder(self, projected: Tensor) -> Tensor:
        """Puts the projection's columns in the order of `Columns`."""
        return projected

    def reorder_backward(self, dprojected: Tensor) -> Tensor:
        return dprojected

    def _conv_weight(self, weights: Weights, channels: slice) -> tuple[Tensor, Tensor | None]:
        return weights["taps"][channels, 0], weights["taps_bias"][channels] if "taps_bias" in weights else None

    def _queries_and_keys(self, qk: Tensor) -> tuple[Tensor, Tensor]:
        first, second = qk.unflatten(1, (2, self.config.heads.groups, -1)).unbind(1)
        return (first, second) if self.config.delta else (second, first)

    def _record_decay(self, weights: Weights, projected: Tensor, saving: bool) -> _Decay:
        inputs = (projected[:, self.config.columns.dt], *(weights[role] for role in _DECAY_ROLES))
        leaves = [x.to(torch.float32, copy=True).requires_grad_() for x in inputs]
        with torch.set_grad_enabled(saving):
            return _Decay(leaves, *self.decay_and_beta(*leaves))

    def cache_shapes(self, max_length: int) -> list[CacheShape]:
        return [*self._cached_inputs, self._cached_state]

    def _convolve(self, weights: Weights, projected: Tensor, batch: Batch) -> Iterator[Tensor]:
        """The convolved queries and keys, and then the values."""
        for (columns, channels, epilogue), cached in zip(self._convolutions, self._cached_inputs, strict=True):
            operands = (projected[:, columns], *self._conv_weight(weights, channels), batch, epilogue)
            yield convolve_cached(*operands, cached) if batch.cache else convolve(*operands)

    def forward(self, weights: Weights, flow: Flow, batch: Batch, tape: Tape, loss_sums: LossSums) -> Flow:
        config = self.config
        hidden = flow["hidden"]
        lora_saved = LoraSaved(batch)
        normed = mixer_input(self.weights["mixer_in"], weights, hidden, config.eps)
        projected = self.reorder(linear(self.weights["mixer_in"], weights, normed, lora_saved))
        del normed
        qk, values = self._convolve(weights, projected, batch)
        decay = self._record_decay(weights, projected, tape.saving)
        operands = chunk_scan.ScanInputs(
            *self._queries_and_keys(qk),
            v=values.unflatten(1, (config.heads.total, -1)),
            log_decay=decay.log_decay.detach(),
            beta=decay.beta.detach(),
            skip=weights["skip"].to(torch.float32, copy=True) if "skip" in weights else None,
        )
        scale = config.heads.key_dim**-0.5 if config.delta else 1.0
        scan_backward = None
        if batch.cache:
            out = scan_cached(batch, operands, scale, config.delta, self._cached_state)
        else:
            out, scan_backward = scan(batch, operands, scale, config.delta, tape.saving)
        out = out.flatten(1).contiguous()
        gated = gated_norm(out, projected[:, config.columns.gate], weights["mixer_norm"], config.norm)
        tape.saved = _Saved(hidden, projected, decay, scan_backward, out, gated, lora_saved)
        onto = None if config.bare else hidden
        result = output_linear(tape, self.weights["mixer_out"], weights, gated, lora_saved, onto, config.residual_scale)
        return {**flow, "hidden": result}

    def backward(self, weights: Weights, gradients: Gradients, dflow: Flow, batch: Batch, tape: Tape) -> Flow:
        config = self.config
        dhidden = dflow["hidden"]
        saved: _Saved = tape.saved
        dout = dhidden if config.residual_scale == 1 else dhidden * config.residual_scale
        dgated = linear_backward(self.weights["mixer_out"], weights, gradients, dout, saved.gated, saved.lora_saved)
        dprojected = torch.empty_like(saved.projected)
        gate = saved.projected[:, config.columns.gate]
        dgate = dprojected[:, config.columns.gate]
        dscan_out, dnorm = gated_norm_backward(dgated, saved.out, gate, weights["mixer_norm"], config.norm, dgate)
        del dgated

        dqk = dscan_out.new_empty(len(dscan_out), config.heads.qk)
        assert saved.scan_backward is not None
        grads = saved.scan_backward(dscan_out.unflatten(1, (config.heads.total, -1)), *self._queries_and_keys(dqk))
        del dscan_out
        decay = saved.decay
        ddt, *dsmall = torch.autograd.grad((decay.log_decay, decay.beta), decay.leaves, (grads.log_decay, grads.beta))
        dprojected[:, config.columns.dt] = ddt
        small = {"mixer_norm": dnorm, "skip": grads.skip, **dict(zip(_DECAY_ROLES, dsmall, strict=True))}
        for role, gradient in small.items():
            if role in gradients and gradient is not None:
                gradients[role].add(gradient)
        self._convolve_backward(weights, gradients, (dqk, grads.v.flatten(1)), saved.projected, dprojected, batch)
        del dqk, grads

        normed = mixer_input(self.weights["mixer_in"], weights, saved.hidden, config.eps)
        dprojected = self.reorder_backward(dprojected)
        dnormed = linear_backward(self.weights["mixer_in"], weights, gradients, dprojected, normed, saved.lora_saved)
        dhidden = mixer_input_backward(weights, gradients, dnormed, saved.hidden, config.eps, dhidden)
        return {**dflow, "hidden": dhidden}

    def _convolve_backward(
        self, weights: Weights, gradients: Gradients, dys: tuple[Tensor, Tensor], x: Tensor, dx: Tensor, batch: Batch
    ) -> None:
        trained = "taps" in gradients
        for dy, (columns, channels, epilogue) in zip(dys, self._convolutions, strict=True):
            weight, bias = self._conv_weight(weights, channels)
            grads = convolve_backward(dy, x[:, columns], weight, bias, batch, epilogue, dx[:, columns], trained)
            if grads:
                dweight, dbias = grads
                gradients["taps"].rows(channels).add(dweight[:, None])
                if bias is not None:
                    gradients["taps_bias"].rows(channels).add(dbias)

    def cost(self, sizes: Sizes) -> StageCost:
        heads = self.config.heads
        hidden = sizes.hidden
        chunk = chunk_scan.CHUNK
        projected, qk, values = map(sizes.of, (self.weights["mixer_in"].shape[0], heads.qk, heads.values))
        states = values * heads.key_dim // chunk
        inverses = sizes.of(heads.total * chunk) * self.config.delta
        squares = sizes.of(heads.groups * chunk) * (1 + self.config.delta)
        decay = sizes.tokens * heads.total * FP32
        # The stack of the forks' states is freed before the gated norm's output, or the gradient of v, is allocated.
        stack = sizes.tokens * heads.values * heads.key_dim * FP32 // (2 * chunk) * sizes.forks
        matmuls = matmul_cost(self.weights.values(), sizes)
        # The scan's matmuls are small, and it takes about twice as long as its traffic alone would.
        scan_forward = qk + 3 * values + states + 2 * inverses
        scan_backward = 4 * qk + 10 * values + 3 * states + inverses + 2 * squares
        forward = Work(
            traffic=4 * hidden + 2 * qk + 5 * values + 2 * scan_forward,
            kernels=22,
            transient=max(hidden, stack - values),
        )
        backward = Work(
            traffic=6 * hidden + 5 * qk + 10 * values + 2 * scan_backward,
            kernels=45 + 2 * sizes.forks,
            transient=hidden + projected + qk + 2 * values + states + max(values + squares + 12 * decay, stack),
        )
        saved = hidden + projected + qk + 4 * values + states + inverses + 7 * decay
        if sizes.cp_size > 1:
            local = sizes.local_heads(heads.total)
            keys = sizes.local_kv_heads(heads.total, heads.groups) * heads.key_dim
            all_to_all = sizes.all_to_all_cost(
                keys, keys, *[local * heads.value_dim, local * FP32 // sizes.element] * 2
            )
            forward += all_to_all
            backward += all_to_all
            for width in (heads.qk, heads.values):
                forward += sizes.conv_exchange_cost(width)
                backward += sizes.conv_exchange_cost(width, backward=True)
            saved += sizes.of(2 * keys) - qk
        return StageCost(
            matmuls.forward + forward,
            matmuls.backward + backward,
            saved=saved,
            output=hidden,
            output_work=matmul_cost([self.weights["mixer_out"]], sizes).forward,
        )

    def flops(self, context: float) -> float:
        """The model FLOPs. For each token the state is written and read, and under the delta rule read once more."""
        heads = self.config.heads
        return super().flops(context) + 6 * (2 + self.config.delta) * heads.values * heads.key_dim
