"""The MTP layer of Qwen3.5 and Qwen3-Next, against transformers' modules, and its tensors under Qwen's names."""

import re

import pytest
import torch
from transformers.modeling_layers import MtpLayer

from headrace import UserError
from tests.checkpoint.published import write_folder
from tests.checkpoint.runs import history, options_for, same_tensors, train
from tests.checkpoint.test_convert import convert
from tests.checkpoint.test_experts import assert_same
from tests.configs.wrappers import with_text
from tests.model.test_mtp import LENGTHS, WEIGHT
from tests.oracle import Oracle, load_tensors, unpack
from tests.tiny import FAMILIES, MODELS, Run, assert_close, documents, exported_config, save_model

_OWN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
_THIRD_LAYER = re.compile(r"model\.(language_model\.)?layers\.2\.")
SHORT = {"max_steps": 2, "save_steps": 1, "warmup_steps": 0, "global_batch_size": 2, "resume": True}


def in_layer(tensors):
    return {name: x for name, x in tensors.items() if name.startswith("mtp.")}


class Reference(Oracle):
    """Loads a model with a third layer, of full attention, and takes that as the MTP layer's block."""

    def __init__(self, config, folder):
        kinds = ["linear_attention", "full_attention", "full_attention"]
        super().__init__(save_model(folder, with_text(config, num_hidden_layers=3, layer_types=kinds)))
        self.mtp = MtpLayer(self.body.config, lambda *_: self.body.layers[2], type(self.body.norm), 2)
        self.own = {f"mtp.{name}.weight": getattr(self.mtp, x).weight for x, name in _OWN.items()}
        with torch.no_grad():
            for weight in self.own.values():
                weight.add_(torch.randn_like(weight) * 0.1)

    def named(self, pick, fused):
        """`fused` says whether the experts are, of the main model and of the MTP layer."""
        stacked = {name: pick(x).detach() for name, x in self.model.named_parameters() if x.requires_grad}
        tensors = {name: pick(x).detach() for name, x in self.own.items()}
        for name, x in stacked.items():
            name = _THIRD_LAYER.sub("mtp.layers.0.", name)
            module, _, stack = name.rpartition(".")
            if not module.endswith(".experts") or fused[name.startswith("mtp.")]:
                tensors[name] = x
                continue
            parts = stack.split("_")[:-1]
            for part, values in zip(parts, x.chunk(len(parts), 1), strict=True):
                tensors |= {f"{module}.{e}.{part}_proj.weight": matrix for e, matrix in enumerate(values)}
        return tensors

    def both_logits(self, tokens):
        body = self.body
        head = self.model.lm_head
        body.config.num_hidden_layers = 2
        final = body(tokens[None], use_cache=False).last_hidden_state
        if len(tokens) == 1:
            return head(final)[0], head(final)[0, :0]
        positions = torch.arange(1, len(tokens))[None]
        following = body.embed_tokens(tokens[None, 1:])
        angles = body.rotary_emb(
            following, positions if "next" in body.config.model_type else positions.expand(3, 1, -1)
        )
        causal = torch.full((len(tokens) - 1,) * 2, -torch.inf).triu(1)[None, None]
        return head(final)[0], head(self.mtp(following, final[:, :-1], angles, causal, positions, None))[0]

    def differentiate(self, batch):
        alone = [(self.both_logits(ids), targets) for row in unpack(batch) for ids, targets in row]
        losses = [
            torch.nn.functional.cross_entropy(
                torch.cat([logits[depth] for logits, _ in alone]), torch.cat([targets[depth:] for _, targets in alone])
            )
            for depth in range(2)
        ]
        (losses[0] + WEIGHT * losses[1]).backward()
        return [loss.item() for loss in losses]


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        pytest.param("qwen3_5_moe", (True, False), id="3.5"),
        pytest.param("qwen3_5_moe", (True, True), id="3.6"),
        pytest.param("qwen3_5", (True, True), id="dense"),
        pytest.param("qwen3_next", (False, False), id="next"),
    ],
)
def test_both_losses_and_all_gradients_match(tmp_path, name, fused, device):
    reference = Reference(MODELS[name], tmp_path / "deeper")
    source = write_folder(tmp_path / "source", reference.named(lambda x: x, fused), MODELS[name])
    run = Run(source, mtp_loss_weight=WEIGHT, device=device)
    outcome = run.step(documents(LENGTHS))
    losses = reference.differentiate(run.batch(documents(LENGTHS)))
    assert [outcome.loss, outcome.mtp_loss] == pytest.approx(losses, rel=1e-5)
    assert_close(run.gradients(), reference.named(lambda x: x.grad, fused))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """The tensors as Qwen3.5 has them, and as 3.6 does."""
    reference = Reference(MODELS["qwen3_5_moe"], tmp_path_factory.mktemp("deeper"))
    return [reference.named(lambda x: x, (True, fused)) for fused in (False, True)]


@pytest.mark.parametrize("fresh", [False, True], ids=["loaded", "fresh"])
def test_a_trained_layer_resumes_and_is_counted_in_the_text_config(tmp_path, qwen, fresh):
    tensors = qwen[fresh]
    config = MODELS["qwen3_5_moe"]
    given = {name: x for name, x in tensors.items() if not (fresh and name in in_layer(tensors))}
    options = options_for(write_folder(tmp_path / "source", given, config), tmp_path, **SHORT, mtp_loss_weight=WEIGHT)
    train(options | {"output_dir": tmp_path / "unbroken"})
    train(options | {"max_steps": 1})
    train(options)
    final = tmp_path / "run/final"
    assert same_tensors(final, tmp_path / "unbroken/final")
    assert history(tmp_path / "run") == history(tmp_path / "unbroken")
    exported = load_tensors(final)
    assert {name: x.shape for name, x in exported.items()} == {name: x.shape for name, x in tensors.items()}
    assert 0 < (exported["mtp.norm.weight"] - (0 if fresh else tensors["mtp.norm.weight"])).abs().max() < 0.02
    assert exported_config(final) == with_text(config, mtp_num_hidden_layers=1)


@pytest.mark.parametrize("name", ["mtp.fc.weight", "mtp.layers.0.mlp.gate.weight", "mtp.extra.weight"])
def test_a_layer_with_a_tensor_too_few_or_too_many_is_not_trained(tmp_path, qwen, name):
    tensors = dict(qwen[0])
    if tensors.pop(name, None) is None:
        tensors[name] = torch.zeros(3)
    with pytest.raises(UserError, match=name):
        Run(write_folder(tmp_path, tensors, MODELS["qwen3_5_moe"]), mtp_loss_weight=WEIGHT)


def test_converting_covers_the_first_layer_and_copies_a_second_which_is_never_trained(tmp_path, qwen):
    second = {"mtp.layers.1.input_layernorm.weight": torch.rand(48)}
    config = MODELS["qwen3_5_moe"]
    source = write_folder(tmp_path / "source", qwen[0] | second, with_text(config, mtp_num_hidden_layers=2))
    assert convert(source, tmp_path / "out") == 0
    assert_same(load_tensors(tmp_path / "out"), qwen[1] | second)
    with pytest.raises(UserError, match="2 MTP layers"):
        Run(source, mtp_loss_weight=WEIGHT)


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("qwen3_next", ["mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"]),
        ("nemotron_h", ["mtp.layers.0.eh_proj.weight", "mtp.layers.1.mixer.gate.weight"]),
        ("minimax_m2", ["model.layers.2.eh_proj.weight", "model.layers.2.self_attn.q_proj.weight", "model.mtp.0.w"]),
    ],
)
def test_an_untrained_layer_reaches_the_export_unchanged(tmp_path, folders, name, extra):
    tensors = load_tensors(folders(name)) | {key: torch.randn(3, 4) for key in extra}
    source = write_folder(tmp_path / "source", tensors, FAMILIES[name])
    train(options_for(source, tmp_path, max_steps=1, learning_rate=0))
    assert_same(load_tensors(tmp_path / "run/final"), tensors)
