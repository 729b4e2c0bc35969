"""DeepSeek-V3 and GLM: the settings that are refused, and those that change nothing."""

import pytest
import torch

from headrace.errors import UserError
from headrace.model.build import build_model
from headrace.model.families.registry import describe
from tests.tiny import FAMILIES


def build(name, **change):
    return build_model(describe(FAMILIES[name] | change)[1], 32, 0.0, torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 2),
        ("deepseek_v3", "n_group", 9),
        ("deepseek_v3", "topk_group", 4),
        ("deepseek_v3", "num_key_value_heads", 1),
        ("deepseek_v3", "head_dim", 16),
        ("deepseek_v3", "q_lora_rank", 0),
        ("deepseek_v3", "v_head_dim", None),
        ("deepseek_v3", "qk_rope_head_dim", 5),
        ("deepseek_v3", "partial_rotary_factor", 0.4),
        ("glm4_moe", "num_experts_per_tok", 7),
        ("glm4_moe", "partial_rotary_factor", 0.25),
        ("glm4_moe", "partial_rotary_factor", 2.0),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(name, setting, value):
    with pytest.raises(UserError, match=setting):
        build(name, **{setting: value})


def test_the_published_settings_of_remote_code_change_nothing():
    published = {
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "moe_layer_freq": 1,
        "ep_size": 1,
        "seq_aux": True,
    }
    assert build("deepseek_v3", **published).weights == build("deepseek_v3").weights
