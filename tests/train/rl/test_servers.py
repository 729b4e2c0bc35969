"""Runs with --sampler-url, against a mock server."""

import threading
from dataclasses import replace

import pytest

from headrace import Options, fit
from headrace.errors import UserError
from headrace.train.rl.servers import client
from headrace.train.rl.servers.source import ServerSource
from tests.ranks import on_ranks
from tests.tiny import save_named
from tests.train.rl.mock_server import MockServer
from tests.train.rl.tasks import records_of, rl_options
from tests.train.rl.tool_tasks import save_caller, tool_options

KEY = "sk-0123456789"
SAME_WEIGHTS = 1e-9  # of `sampler_kl`


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_named(tmp_path_factory.mktemp("model"), "qwen3_dense_layers")


@pytest.fixture
def kind():
    return "vllm"


@pytest.fixture
def server(kind, model, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv(client.KEY_VARIABLE, KEY)
    with MockServer(kind, model, tmp_path, KEY) as started:
        yield started


@pytest.fixture
def options(model, server, tmp_path):
    sizes = {"prompts_per_step": 1, "num_generations": 4, "max_new_tokens": 3, "max_steps": 2}
    return rl_options(model, tmp_path / "run", sampler_url=server.url, learning_rate=0.1, **sizes)


@pytest.mark.parametrize(
    ("kind", "lora_rank"),
    [
        *[("vllm", 2), ("sglang", None)],
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in [("vllm", None), ("sglang", 2)]),
    ],
)
def test_the_server_samples_each_step_s_weights_and_nothing_is_left_of_them_or_the_key(
    options, server, tmp_path, lora_rank, capsys
):
    fit(replace(options, lora_rank=lora_rank, save_steps=1))
    assert [x["sampler_kl"] < SAME_WEIGHTS for x in records_of(tmp_path / "run")] == [True, True]
    assert list(server.models) == ["base"]
    assert not (tmp_path / "run/.sampler").exists()
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert KEY not in "".join(capsys.readouterr())


def test_stale_weights_stop_the_run_before_their_update(options, server, tmp_path):
    server.is_deaf = True
    with pytest.raises(UserError, match=r"stale or other weights.*Step 1 is saved"):
        fit(options)


def test_a_small_gap_stops_the_run_only_if_it_stays():
    source = ServerSource(type("Api", (), {"client": client.Client("http://127.0.0.1")}), None, None)
    for sampler_kl in (0.03, 0.03, 0.01, 0.03, 0.03):
        source.check(sampler_kl)
    with pytest.raises(UserError, match=r"sampler_kl is 0\.03"):
        source.check(0.03)


def lose(*_):
    return None, None


def test_lost_replies_and_a_busy_server_are_retried(options, server, tmp_path):
    server.faults = {"/v1/completions": [lose, lambda *_: (503, "")], "/v1/load_lora_adapter": [lose]}
    fit(replace(options, lora_rank=2, max_steps=1))
    seeds = [body["seed"] for body in server.bodies("/v1/completions")]
    assert (len(seeds), len(set(seeds))) == (4 + 2, 4)
    assert records_of(tmp_path / "run")[0]["sampler_kl"] < SAME_WEIGHTS


def test_a_server_that_hangs_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(client, "_GET_SECONDS", 0.01)
    release = threading.Event()
    server.faults = {"/v1/models": [lambda *_: release.wait() and lose()]}
    with pytest.raises(UserError, match="has not answered /v1/models"):
        client.Client(server.url).ask("/v1/models")
    release.set()


def choice_with(**changes):
    return lambda status, reply: (status, {"choices": [reply["choices"][0] | changes]})


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        ("/v1/models", lambda *_: (307, ""), "No redirect is followed"),
        ("/v1/models", lambda *_: (401, ""), "Set HEADRACE_SAMPLER_KEY"),
        ("/v1/models", lambda *_: (400, f"Bad header {KEY}"), r"Bad header \[key\]"),
        ("/v1/models", lambda *_: (200, "<html>"), "unexpected reply"),
        ("/v1/models", lambda *_: (200, {"data": [{"id": "x", "owned_by": "other"}]}), "calls itself other"),
        ("/v1/models", lose, "Check that it is running"),
        ("/collective_rpc", lambda *_: (404, ""), "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/completions", choice_with(token_ids=None), "unexpected reply"),
        ("/v1/completions", choice_with(finish_reason="abort"), "finish reason abort"),
        ("/v1/completions", choice_with(token_ids=[101], logprobs={"token_logprobs": [0]}), "outside the model's"),
    ],
)
def test_a_server_s_fault_is_named(options, server, path, fault, message):
    server.faults = {path: [fault] * 4}
    with pytest.raises(UserError, match=message):
        fit(options)
    assert not server.bodies("/elsewhere")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        ({"temperature": 0.7, "top_k": 5}, "Give --temperature 1"),
        ({"max_new_tokens": 20}, "context of 16 tokens"),
    ],
)
def test_a_server_that_cannot_give_the_run_s_answers_is_refused(options, server, changes, message):
    server.context = 16
    with pytest.raises(UserError, match=message):
        fit(replace(options, **changes))


@pytest.mark.parametrize(
    "url", [f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1?key={KEY}", KEY, "http://127.0.0.1:x"]
)
def test_an_address_that_is_not_plain_is_refused_and_not_repeated(url):
    with pytest.raises(UserError, match="must be a plain address") as refusal:
        Options(sampler_url=url)
    assert KEY not in str(refusal.value)


def _fit_on_rank(_world, options):
    fit(options)


@pytest.mark.exhaustive
def test_two_ranks_roll_out_an_environment_on_a_server(tmp_path):
    model = save_caller(tmp_path / "model")
    with MockServer("vllm", model, tmp_path) as server:
        options = tool_options(model, tmp_path / "run", sampler_url=f"{server.url}/v1", lora_rank=2, save_steps=1)
        on_ranks(2, _fit_on_rank, replace(options, learning_rate=0.1))
    assert len(server.bodies("/v1/load_lora_adapter")) == 2
    for record in records_of(tmp_path / "run"):
        assert record["sampler_kl"] < SAME_WEIGHTS
        assert record["turns"] > 1
