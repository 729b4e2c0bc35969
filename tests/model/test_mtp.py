"""Multi-token prediction against transformers' MtpLayer, with the loss as DeepSeek-V3's paper defines it."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers.modeling_layers import MtpLayer

from headrace.model.core import batch as batch_module
from headrace.runtime.distributed.context import DistContext
from tests.oracle import Oracle, load_tensors, unpack
from tests.ranks import on_ranks
from tests.runtime.test_offload import steps
from tests.tiny import FAMILIES, Run, assert_close, documents, relative_error, save_model

WEIGHT = 0.3
LENGTHS = [20, 11, 1, 30, 2, 9, 3, 17]
_OWN = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}


class Reference(Oracle):
    """Loads a model with one more layer, takes that as the MTP layer's block, and writes both to `folder`."""

    def __init__(self, config, folder):
        self.layers = layers = config["num_hidden_layers"]
        deeper = save_model(folder / "deeper", config | {"num_hidden_layers": layers + 1})
        super().__init__(deeper)
        body = self.model.model
        self.mtp = MtpLayer(self.model.config, lambda *_: body.layers[layers], type(body.norm), layers)
        self.own = {f"model.layers.{layers}.{name}.weight": getattr(self.mtp, x).weight for x, name in _OWN.items()}
        with torch.no_grad():
            for weight in self.own.values():
                weight.add_(torch.randn_like(weight) * 0.1)
        save_file(load_tensors(deeper) | self.own, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))

    def both_logits(self, tokens):
        body = self.model.model
        config = self.model.config
        config.num_hidden_layers = self.layers
        final = body(tokens[None], use_cache=False).last_hidden_state
        config.num_hidden_layers += 1
        if len(tokens) == 1:
            return self.model.lm_head(final)[0], final.new_zeros(0, config.vocab_size)
        positions = torch.arange(1, len(tokens))[None]
        following = body.embed_tokens(tokens[None, 1:])
        causal = torch.full((len(tokens) - 1,) * 2, -torch.inf).triu(1)[None, None]
        ahead = self.mtp(following, final[:, :-1], body.rotary_emb(following, positions), causal, positions, None)
        return self.model.lm_head(final)[0], self.model.lm_head(ahead)[0]

    def differentiate(self, batch):
        """Each document alone: position t predicts token t + 1 and, given that, token t + 2."""
        alone = [(self.both_logits(ids), targets) for row in unpack(batch) for ids, targets in row]
        losses = [
            torch.nn.functional.cross_entropy(
                torch.cat([logits[depth] for logits, _ in alone]), torch.cat([targets[depth:] for _, targets in alone])
            )
            for depth in range(2)
        ]
        (losses[0] + WEIGHT * losses[1]).backward()
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients = self.gradients() | {name: weight.grad for name, weight in self.own.items()}
        return [loss.item() for loss in losses], {
            name: x for name, x in gradients.items() if "correction_bias" not in name
        }


@pytest.mark.parametrize(("family", "more"), [("deepseek_v3", {}), ("glm4_moe", {"tie_word_embeddings": True})])
@pytest.mark.parametrize("options", [{}, {"recompute": True, "offload": True}], ids=["resident", "offloaded"])
def test_both_losses_and_all_gradients_match(family, more, options, device, tmp_path):
    reference = Reference(FAMILIES[family] | more, tmp_path)
    run = Run(tmp_path, mtp_loss_weight=WEIGHT, device=device, **options)
    outcome = run.step(documents(LENGTHS))
    losses, gradients = reference.differentiate(run.batch(documents(LENGTHS)))
    assert [outcome.loss, outcome.mtp_loss] == pytest.approx(losses, rel=1e-5)
    assert_close(run.gradients(), gradients)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_the_logits_are_those_of_the_document_alone_and_no_target_leaves_it(family, tmp_path, monkeypatch):
    seen = []
    cross_entropy = batch_module.cross_entropy
    monkeypatch.setattr(
        batch_module, "cross_entropy", lambda *x: seen.append((x[0].clone(), x[1])) or cross_entropy(*x)
    )
    reference = Reference(FAMILIES[family], tmp_path)
    examples = documents([13, 1, 9, 2, 7], prompts=False)
    run = Run(tmp_path, mtp_loss_weight=WEIGHT, global_batch_size=1, micro_batch_size=1)
    run.step(examples)
    (_, (logits, targets)) = seen
    start = 0
    for ids, _ in unpack(run.batch(examples))[0]:
        assert targets[start : start + len(ids)].clamp(min=-1).tolist() == [*ids[2:].tolist(), -1, -1][-len(ids) :]
        assert relative_error(logits[start : start + len(ids) - 1], reference.both_logits(ids)[1]) < 1e-5
        start += len(ids)


def sharded(world, model, device):
    options = {"world": world, "device": device, "mtp_loss_weight": WEIGHT, "gtp": 2, "ep": 2, "micro_batch_size": 1}
    run = Run(model, **options)  # On a GPU, under one graph.
    outcome = run.step(documents(LENGTHS))
    run.trainer.close()
    options |= {"dtype": "bfloat16", "router_bias_rate": 0.01, "micro_batch_size": 2}
    replays = [steps(Run(model, cuda_graph=mode, **options)) for mode in ("off", "full") if device == "cuda"]
    return [outcome.loss, outcome.mtp_loss], run.gradients(), replays


def test_a_sharded_graphed_run_matches_the_reference(device, tmp_path):
    reference = Reference(FAMILIES["deepseek_v3"], tmp_path)
    losses, gradients = reference.differentiate(Run(tmp_path, world=DistContext()).batch(documents(LENGTHS)))
    for actual, actual_gradients, replays in on_ranks(2, sharded, tmp_path, device, gpu=device == "cuda"):
        assert actual == pytest.approx(losses, rel=1e-5)
        assert_close(actual_gradients, gradients)
        assert replays[:1] == replays[1:]
