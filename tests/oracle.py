"""transformers as the reference. It sees each document alone, so it knows nothing of packing."""

import copy
import re
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# Saved, but not trained: the buffers of routers and of n-gram hashes, and indexers, which only choose.
_FROZEN = re.compile(
    r"\.indexer\.|\.ple_embedding\.\w+$|\.(e_score_correction_bias|expert_bias|layer_scalar|gate\.bias|tid2eid)$"
)
TOWER = re.compile(
    r"(^|\.)(visual|vision_tower|vision_model|connector|embed_vision|mm_projector|multi_modal_projector)\."
)
_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def auto_class(config):
    """`AutoModelForCausalLM` would leave out some wrappers' towers, and does not know Mistral 4."""
    for_images = hasattr(config, "text_config") or config.model_type == "mistral4"
    return AutoModelForImageTextToText if for_images else AutoModelForCausalLM


def load_tensors(folder):
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def unpack(batch):
    """Each packed sequence as a list of (tokens, targets)."""
    sequences = []
    for tokens, targets, positions, lengths in zip(
        batch.tokens, batch.targets, batch.positions, batch.lengths, strict=True
    ):
        documents = [slice(i, i + n) for i, n in enumerate(lengths) if n and positions[i] == 0]
        sequences.append(
            [(torch.tensor(tokens[document]).long(), torch.tensor(targets[document]).long()) for document in documents]
        )
    return [sequence for sequence in sequences if sequence]


class Oracle:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        self.model, report = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
            folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        self.model.to(device)
        self.body = self.model.get_decoder() if hasattr(self.model.config, "text_config") else self.model.model
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not _FROZEN.search(name) and not TOWER.search(name))
        self.routed = []
        for name, module in self.model.named_modules():
            if name.endswith("norm"):
                module.to(dtype)  # transformers 5.17 keeps DeepSeek-V4's in fp32, and then fails on their output.
            if name.endswith((".gate", ".router")) and ".self_attn." not in name and not name.endswith(".router.gate"):
                module.register_forward_hook(self._note_routing)

    def _note_routing(self, router, inputs, outputs):
        """Each token's scores, normalised over all experts, and the experts that transformers chose."""
        if hasattr(router, "per_expert_scale"):  # Gemma's has a norm of its own, and returns its scores.
            self.routed.append((outputs[0], outputs[2]))
            return
        linear = getattr(router, "gate", router)
        hidden = inputs[0].flatten(0, -2).to(linear.weight.dtype)  # ERNIE keeps its router in fp32.
        logits = torch.nn.functional.linear(hidden, linear.weight, getattr(linear, "bias", None))
        config = self.body.config
        biased = hasattr(router, "e_score_correction_bias") or hasattr(router, "use_expert_bias")
        biased |= config.model_type in ("minimax_m2", "afmoe", "hy_v3")  # Their bias lies beside the router.
        default = "sigmoid" if biased else "softmax"
        scores = _SCORES[getattr(config, "scoring_func", default)](logits.float())
        if biased or any(hasattr(router, name) for name in ("tid2eid", "moe_statics", "topk_group")):
            (chosen,) = (x for x in outputs if not x.is_floating_point())
        else:
            chosen = scores.topk(config.num_experts_per_tok).indices
        self.routed.append((scores / scores.sum(-1, keepdim=True), chosen))

    def logits(self, tokens):
        body = self.body
        # Dynamic RoPE remembers the longest sequence that it has seen.
        if getattr(body, "rotary_emb", None):
            body.rotary_emb = type(body.rotary_emb)(body.config).to(self.model.device)
        self.routed = []
        return self.model(tokens[None].to(self.model.device), use_cache=False).logits[0].float()

    def losses(self, batch):
        """The loss and, by its definition, the load-balancing aux loss. That of transformers pools the layers."""
        loss = aux_loss = targets = tokens = 0
        for sequence in unpack(batch):
            routed = []
            for ids, labels in sequence:
                logits = self.logits(ids)
                loss = loss + torch.nn.functional.cross_entropy(logits, labels.to(logits.device), reduction="sum")
                targets += int((labels >= 0).sum())
                routed.append(self.routed)
            size = sum(len(ids) for ids, _ in sequence)
            tokens += size
            for layer in zip(*routed, strict=True):
                probs, chosen = map(torch.cat, zip(*layer, strict=True))
                shares = chosen.flatten().bincount(minlength=probs.shape[1]) / size
                aux_loss = aux_loss + probs.shape[1] * (shares * probs.mean(0)).sum() * size / len(self.routed)
        return loss / targets, torch.as_tensor(aux_loss / tokens)

    def backward(self, batch, aux_loss_coef=0.0):
        self.model.zero_grad()
        loss, aux_loss = self.losses(batch)
        (loss + aux_loss_coef * aux_loss).backward()
        self.routed = []
        for parameter in self.model.parameters():
            if parameter.grad is None and parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
        return loss.item(), aux_loss.item()

    def _on_disk(self, pick):
        model = auto_class(self.model.config).from_config(copy.deepcopy(self.model.config), dtype=torch.float32)
        model.load_state_dict(self.model.state_dict())
        with torch.no_grad():
            for target, source in zip(model.parameters(), self.model.parameters(), strict=True):
                target.copy_(pick(source))
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            return {name: tensor.clone() for name, tensor in load_tensors(folder).items() if not TOWER.search(name)}

    def weights(self):
        """The weights, under the names and in the layouts that transformers saves. A tower is left out."""
        return self._on_disk(lambda parameter: parameter)

    def gradients(self):
        tensors = self._on_disk(lambda parameter: parameter.grad if parameter.requires_grad else parameter)
        return {name: tensor for name, tensor in tensors.items() if not _FROZEN.search(name)}
