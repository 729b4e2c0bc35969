"""`torch.optim.Muon` and AdamW on tensors as they are on disk, which are split as transformers splits their outputs."""

import re

import torch

_ADAMW = re.compile(r"embed|head\.weight|router|\.gate\.weight|shared_expert_gate|conv(1d)?\.weight|\.ape$|bias$")


def _per_head(x, heads, sizes):
    return x.unflatten(0, (heads, -1)).split(sizes, 1)


def _of_one_tensor(name, x, config):
    """Views of the matrices in x [out, in]. All but the last axis of a view are outputs."""
    module = name.removesuffix(".weight").rpartition(".")[2]
    kind = config.model_type
    if module == "gate_up_proj" and kind == "gpt_oss":
        return x[::2], x[1::2]
    if module in ("gate_up_proj", "input_linear"):
        return x.chunk(2)
    if module == "q_proj" and kind.startswith(("qwen3_5", "qwen3_next", "qwen4")):
        return _per_head(x, config.num_attention_heads, config.head_dim)
    if module == "kv_a_proj_with_mqa":
        return x.split([config.kv_lora_rank, config.qk_rope_head_dim])
    if module == "kv_b_proj":
        return _per_head(x, config.num_attention_heads, [config.qk_nope_head_dim, config.v_head_dim])
    if module in ("in_proj_qkv", "in_proj_qkvz", "in_proj_ba"):
        groups = config.linear_num_key_heads
        members = config.linear_num_value_heads // groups
        key, value = config.linear_key_head_dim, members * config.linear_value_head_dim
        if module == "in_proj_qkv":
            return x.split([groups * key, groups * key, groups * value])
        return _per_head(x, groups, [key, key, value, value] if module == "in_proj_qkvz" else members)
    if module == "in_proj" and kind == "lfm2_moe":
        return x.chunk(3)
    if module == "in_proj":
        if kind == "nemotron_h":
            heads, state = config.mamba_num_heads, config.n_groups * config.ssm_state_size
        else:
            heads, state = config.mamba_n_heads, config.mamba_n_groups * config.mamba_d_state
        inner = (len(x) - heads) // 2 - state
        return x.split([inner, inner, state, state, heads])
    if module == "wo_a":
        return x.chunk(config.o_groups)
    if module in ("hc_attn_fn", "hc_ffn_fn"):
        return x.split([config.hc_mult, config.hc_mult, config.hc_mult**2])
    return [x]


def split(tensors, config):
    """Copies of Muon's matrices, and of the tensors that keep AdamW, by name."""
    matrices, others = {}, {}
    for name, tensor in tensors.items():
        if tensor.ndim == 1 or not tensor.numel() or _ADAMW.search(name):
            others[name] = tensor.float().clone()
            continue
        if tensor.ndim == 3 and tensor.shape[2 if "down_proj" in name or "output" in name else 1] == config.hidden_size:
            tensor = tensor.mT  # [E, in, out]
        for expert, x in enumerate(tensor if tensor.ndim == 3 else [tensor]):
            for number, view in enumerate(_of_one_tensor(name, x, config)):
                matrices[name, expert, number] = view.flatten(0, -2).float().clone()
    return matrices, others


class TorchOptimizers:
    """torch's optimizers on copies of the weights. Weight decay is for the matrices alone."""

    def __init__(self, weights, config, learning_rate, weight_decay=0.0):
        self.config = config
        self.matrices, self.others = split(weights, config)
        self.optimizers = [
            torch.optim.Muon(self.matrices.values(), learning_rate, weight_decay, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(self.others.values(), learning_rate, (0.9, 0.95), 1e-4, weight_decay=0),
        ]

    def step(self, gradients, max_grad_norm):
        parameters = self.matrices | self.others
        matrices, others = split(gradients, self.config)
        for key, gradient in (matrices | others).items():
            parameters[key].grad = gradient
        torch.nn.utils.clip_grad_norm_(parameters.values(), max_grad_norm)
        for optimizer in self.optimizers:
            optimizer.step()
