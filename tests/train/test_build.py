"""From the options to a resolved config."""

from dataclasses import FrozenInstanceError

import pytest

from headrace import Options, UserError, fit
from headrace.train.build import build_config, replan
from tests.tiny import counting, documents, write_jsonl


def test_a_run_builds_its_options_once_for_each_step_of_the_set_up(tmp_path, folders, monkeypatch):
    data = write_jsonl(tmp_path / "data.jsonl", documents([30, 28, 26, 20]))
    options = Options(model=folders("qwen3_moe"), data=data, output_dir=tmp_path / "run", device="cpu", max_steps=1)
    built = counting(monkeypatch, Options, "__post_init__")
    fit(options)
    assert len(built) == 5  # for the machine, the model, the early check of the fit, the data and the plan


def test_a_config_has_its_defaults_filled_in(folders):
    options = build_config(Options(model=folders("qwen3_moe"), device="cpu", lora_rank=2)).options
    assert (options.seq_len, options.global_batch_size, options.micro_batch_size) == (64, 8, 1)
    assert (options.nproc, options.gtp, options.ep, options.egtp, options.cuda_graph) == (1, 1, 1, 1, "off")
    assert (options.learning_rate, options.lora_alpha, options.lora_targets) == (3e-4, 4, ("attention", "experts"))


def test_planning_again_allows_for_reserved_memory_and_leaves_the_config_as_it_was(folders):
    config = build_config(Options(model=folders("qwen3_moe"), device="cpu"))
    with pytest.raises(UserError, match="does not fit"):
        replan(config.reserving(1 << 60))
    assert replan(config) is config
    with pytest.raises(FrozenInstanceError):
        config.strategy = None
