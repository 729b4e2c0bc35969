"""Folders as DeepSeek publishes them, made from those that transformers saves."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.oracle import load_tensors
from tests.tiny import save_model

_OUTSIDE = {"lm_head.weight": "head.weight", "embed_tokens.weight": "embed.weight"}


def write_folder(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_published(tensors, config):
    """`save_pretrained` goes only part of the way back to DeepSeek-V4's own names."""
    if config["model_type"] != "deepseek_v4":
        return tensors

    def rename(name):
        name = name.removeprefix("model.").replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm.")
        return _OUTSIDE.get(name, name)

    return {rename(name): x for name, x in tensors.items()}


def mtp_prefix(config):
    return "mtp.0." if config["model_type"] == "deepseek_v4" else f"model.layers.{config['num_hidden_layers']}."


def with_mtp(folder, config, dtype=torch.float32):
    """The tensors of a model with an MTP layer, whose block is the last layer's with other values."""
    tensors = as_published(load_tensors(save_model(folder, config, dtype=dtype)), config)
    last, size = re.compile(rf"(model\.)?layers\.{config['num_hidden_layers'] - 1}\."), config["hidden_size"]
    shapes = {last.sub("", name): x.shape for name, x in tensors.items() if last.match(name)}
    shapes |= {"enorm.weight": [size], "hnorm.weight": [size]}
    if config["model_type"] == "deepseek_v4":
        shapes |= {"e_proj.weight": [size, size], "h_proj.weight": [size, size], "norm.weight": [size]}
        shapes |= {name: x.shape for name, x in tensors.items() if name.startswith("hc_head_")}
    else:
        shapes |= {"eh_proj.weight": [size, 2 * size], "shared_head.norm.weight": [size]}
        shapes |= dict.fromkeys(["embed_tokens.weight", "shared_head.head.weight"], (config["vocab_size"], size))
    return tensors | {mtp_prefix(config) + name: (torch.randn(shape) / 10).to(dtype) for name, shape in shapes.items()}
