"""The table of families and features in docs/models.md, cell by cell."""

from pathlib import Path

import pytest
import torch

from headrace.errors import UserError
from headrace.model.families.registry import FAMILIES, describe, is_available
from tests.configs.wrappers import WRAPPERS
from tests.ranks import on_ranks
from tests.tiny import UNLIKE_FAMILIES_THEN_THE_REST, Run, assert_close, documents, exhaustive

_LINES = (Path(__file__).parents[1] / "docs" / "models.md").read_text().split("\n\n")[1].splitlines()
_HEAD, _, *_ROWS = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in _LINES)
TABLE = {row[0]: dict(zip(_HEAD[2:], row[2:], strict=True)) for row in _ROWS}
CHANGE_THE_STEP = {
    "LoRA": {"lora_rank": 2},
    "MXFP8": {"weight_format": "mxfp8"},
    "Router bias": {"router_bias_rate": 0.05},
    "MTP": {"mtp_loss_weight": 0.3},
}
EXAMPLES = documents([20, 11, 30, 9, 17])


def test_the_table_has_every_family_and_only_features_that_are_tested_here():
    assert TABLE.keys() == FAMILIES.keys()
    assert _HEAD[2:] == ["Sharding", "Offload", *CHANGE_THE_STEP]
    assert {row[feature] for row in TABLE.values() for feature in ("Sharding", "Offload")} == {"yes"}


def test_another_model_gets_the_list_of_families():
    with pytest.raises(UserError) as error:
        describe({"model_type": "falcon"})
    assert all(family in str(error.value) for family in TABLE)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"model_type": "gemma3_text"}, "gemma4_text"),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}, "gemma4"),
        ({"model_type": "deepseek_v31", "kv_lora_rank": 512}, "deepseek_v3"),
        ({"model_type": "qwen3_6_moe", "text_config": WRAPPERS["qwen3_5_moe"]["text_config"]}, "qwen3_5_moe"),
    ],
)
def test_the_nearest_families_come_first(config, nearest):
    with pytest.raises(UserError, match=f"nearest supported types are {nearest},"):
        describe(config)


def losses(model, **options):
    run = Run(model, micro_batch_size=4, **options)
    return [run.step(EXAMPLES, 3e-3).loss for _ in range(2)]


@pytest.mark.parametrize("family", [x if x in UNLIKE_FAMILIES_THEN_THE_REST else exhaustive(x) for x in TABLE])
def test_each_feature_trains_and_acts_or_is_refused(folders, family):
    plain = losses(folders(family))
    for feature, options in CHANGE_THE_STEP.items():
        if TABLE[family][feature] == "no":
            with pytest.raises(UserError, match=next(iter(options)).replace("_", "-")):
                Run(folders(family), **options)
        else:
            first, second = losses(folders(family), **options)
            assert first > second != plain[1], feature


def together(world, models, placement):
    """One step with every feature that the family has, but for LoRA."""
    results = {}
    for family, model in models.items():
        features = [x for name, x in CHANGE_THE_STEP.items() if name != "LoRA" and TABLE[family][name] == "yes"]
        options = {name: value for feature in features for name, value in feature.items()}
        run = Run(model, world=world, micro_batch_size=1, aux_loss_coef=0.1, **options, **placement)
        run.step(EXAMPLES, 3e-3)
        results[family] = run.gradients(), run.weights()
    return results


@pytest.mark.parametrize("families", [list(TABLE)[::3], exhaustive(list(TABLE))], ids=["a third", "all"])
def test_sharded_and_offloaded_each_family_equals_one_resident_rank(folders, families):
    models = {family: folders(family) for family in families if is_available(FAMILIES[family])}
    alone = together(None, models, {})
    (sharded, *_) = on_ranks(4, together, models, {"gtp": 2, "ep": 2, "egtp": 2, "offload": True, "recompute": True})
    for family, (gradients, weights) in alone.items():
        assert_close(sharded[family][0], gradients)
        assert_close(sharded[family][1], weights)
        assert all(torch.isfinite(x).all() for x in weights.values())
