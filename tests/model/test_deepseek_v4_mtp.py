"""V4's MTP layer against a plain reference. transformers lacks the layer, but lends the block inside it."""

import json

import pytest
import torch
from safetensors.torch import save_file

from headrace.model.core import batch as batch_module
from headrace.runtime.distributed.context import DistContext
from tests.oracle import Oracle, load_tensors, unpack
from tests.ranks import on_ranks
from tests.tiny import FAMILIES, Run, assert_close, documents, relative_error, save_model

CONFIG = FAMILIES["deepseek_v4"]
WEIGHT = 0.3
LENGTHS = [20, 11, 1, 30, 2, 9, 3, 17]
LAYERS = CONFIG["num_hidden_layers"]
SIZE = CONFIG["hidden_size"]
STREAMS = CONFIG["hc_mult"]
SHAPES = {
    **{f"{name}.weight": (SIZE,) for name in ("enorm", "hnorm", "norm")},
    **{f"{name}.weight": (SIZE, SIZE) for name in ("e_proj", "h_proj")},
    "hc_head_fn": (STREAMS, STREAMS * SIZE),
    "hc_head_base": (STREAMS,),
    "hc_head_scale": (1,),
}


def unit(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def renamed(tensors, own):
    """The last layer becomes the MTP layer, and gains what that has of its own."""
    moved = {name.replace(f"model.layers.{LAYERS}.", "mtp.0."): x for name, x in tensors.items()}
    return moved | {f"mtp.0.{name}": x for name, x in own.items()}


class Reference(Oracle):
    def __init__(self, folder):
        more = {"num_hidden_layers": LAYERS + 1, "layer_types": [*CONFIG["layer_types"], "sliding_attention"]}
        deeper = save_model(folder / "deeper", CONFIG | more)
        super().__init__(deeper)
        self.own = {name: (torch.randn(x) * 0.1 + (len(x) == 1)).requires_grad_() for name, x in SHAPES.items()}
        save_file(renamed(load_tensors(deeper), self.own), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(CONFIG | {"num_nextn_predict_layers": 1}))

    def both_logits(self, tokens):
        """The last position has no following token. It gets the first, which no earlier position can see."""
        body = self.model.model
        own = self.own
        streams = []

        def enter(_, arguments):
            streams.append(arguments[0])
            token = (unit(body.embed_tokens(tokens.roll(-1))) * own["enorm.weight"]) @ own["e_proj.weight"].T
            return (unit(arguments[0]) * own["hnorm.weight"]) @ own["h_proj.weight"].T + token[:, None], *arguments[1:]

        block = body.layers[LAYERS]
        with block.register_forward_pre_hook(enter), block.register_forward_hook(lambda *x: streams.append(x[2][0])):
            body(tokens[None], use_cache=False)
        trunk, ahead = streams
        logits = unit(ahead.flatten(1)) @ own["hc_head_fn"].T * own["hc_head_scale"] + own["hc_head_base"]
        collapsed = torch.einsum("tn,tnh->th", logits.sigmoid() + 1e-6, ahead)
        finals = body.norm(body.hc_head(trunk))[0], (unit(collapsed) * own["norm.weight"])[:-1]
        return [self.model.lm_head(x) for x in finals]

    def differentiate(self, batch):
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
        gradients = renamed(self.gradients(), {name: x.grad for name, x in self.own.items()})
        return [loss.item() for loss in losses], {name: x for name, x in gradients.items() if ".indexer." not in name}


@pytest.mark.parametrize("options", [{}, {"recompute": True, "offload": True}], ids=["resident", "offloaded"])
def test_both_losses_and_all_gradients_match(options, device, tmp_path):
    reference = Reference(tmp_path)
    run = Run(tmp_path, mtp_loss_weight=WEIGHT, device=device, **options)
    outcome = run.step(documents(LENGTHS))
    losses, gradients = reference.differentiate(run.batch(documents(LENGTHS)))
    assert [outcome.loss, outcome.mtp_loss] == pytest.approx(losses, rel=1e-5)
    assert_close(run.gradients(), gradients)


def test_the_logits_are_those_of_the_document_alone_and_no_target_leaves_it(tmp_path, monkeypatch):
    seen = []
    cross_entropy = batch_module.cross_entropy
    monkeypatch.setattr(
        batch_module, "cross_entropy", lambda *x: seen.append((x[0].clone(), x[1])) or cross_entropy(*x)
    )
    reference = Reference(tmp_path)
    examples = documents([15, 1, 7, 2, 7], prompts=False)
    run = Run(tmp_path, mtp_loss_weight=WEIGHT, global_batch_size=1, micro_batch_size=1)
    run.step(examples)
    (_, (logits, targets)) = seen
    start = 0
    for ids, _ in unpack(run.batch(examples))[0]:
        assert targets[start : start + len(ids)].clamp(min=-1).tolist() == [*ids[2:].tolist(), -1, -1][-len(ids) :]
        assert relative_error(logits[start : start + len(ids) - 1], reference.both_logits(ids)[1]) < 1e-5
        start += len(ids)


def sharded(world, model, device):
    run = Run(model, world=world, device=device, mtp_loss_weight=WEIGHT, gtp=2, ep=2, micro_batch_size=1)
    outcome = run.step(documents(LENGTHS))
    run.trainer.close()
    return [outcome.loss, outcome.mtp_loss], run.gradients()


def test_a_sharded_run_matches_the_reference(device, tmp_path):
    reference = Reference(tmp_path)
    losses, gradients = reference.differentiate(Run(tmp_path, world=DistContext()).batch(documents(LENGTHS)))
    for actual, actual_gradients in on_ranks(2, sharded, tmp_path, device, gpu=device == "cuda"):
        assert actual == pytest.approx(losses, rel=1e-5)
        assert_close(actual_gradients, gradients)
