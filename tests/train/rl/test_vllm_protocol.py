"""A run's requests and the mock server's replies are what vLLM's own classes take. CONTRIBUTING.md has the set-up."""

import importlib.util

import pytest

from headrace import fit
from tests.tiny import save_named
from tests.train.rl.mock_server import MockServer
from tests.train.rl.tasks import rl_options

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]


def validated(kind, fields):
    """vLLM ignores the fields that it does not know."""
    assert fields.keys() <= kind.model_fields.keys()
    return kind.model_validate(fields)


def test_requests_and_replies_are_vllm_s(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    from vllm.entrypoints.openai.completion import protocol
    from vllm.entrypoints.serve.engine.protocol import ModelCard
    from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest

    model = save_named(tmp_path / "model", "qwen3_moe")
    with MockServer("vllm", model, tmp_path) as server:
        fit(rl_options(model, tmp_path / "run", sampler_url=server.url, lora_rank=2, prompts_per_step=1, max_steps=1))
    validated(LoadLoRAAdapterRequest, *server.bodies("/v1/load_lora_adapter"))
    validated(UnloadLoRAAdapterRequest, *server.bodies("/v1/unload_lora_adapter"))
    validated(ModelCard, server.log[0][2]["data"][0])
    assert ModelCard(id="any").owned_by == "vllm"
    exchanges = [(body, reply) for path, body, reply in server.log if path == "/v1/completions"]
    assert len(exchanges) == 4
    for body, reply in exchanges:
        models_own = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
        params = validated(protocol.CompletionRequest, body).to_sampling_params(body["max_tokens"], models_own)
        assert [getattr(params, name) for name in models_own] == [1, 1, 0, 0, 1]
        assert (params.seed, params.logprobs, params.n) == (body["seed"], 0, 1)
        validated(protocol.CompletionResponse, reply)
        validated(protocol.CompletionResponseChoice, reply["choices"][0])
        validated(protocol.CompletionLogProbs, reply["choices"][0]["logprobs"])
