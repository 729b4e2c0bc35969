"""The requests of vLLM 0.36 and SGLang 1.0: for an answer in token ids, for an adapter, and for whole weights."""

import base64
import io
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.checkpoint.convert.vllm_support import VLLM_SUPPORT
from headrace.engine.sampler.requests import SamplingParams
from headrace.train.rl.servers.client import RETRY_SECONDS, Client, ServerError
from headrace.train.rl.user_code import RolloutError


class Reply(NamedTuple):
    """One answer, as the server gave it."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str
    routing: np.ndarray | None  # Flat, for all tokens but the last, in all layers.


class Api(ABC):
    """A server that holds the model `base`. Answers come from the one named `adapter`, if any."""

    lora_paths: str  # What its paths for loading and unloading an adapter start with.
    lora_remedy: str

    def __init__(self, client: Client, card: Mapping[str, Any]) -> None:
        self.client = client
        self.fuses_experts = False  # in an adapter's tensors
        self._adapter_settings: dict[str, Any] = {}
        self.base: str = card["id"]
        self._context: int | None = card.get("max_model_len")
        self.adapter: str | None = None

    @abstractmethod
    def answer(self, ids: list[int], params: SamplingParams) -> Reply:
        """One answer. Each setting is sent, since a server would take the others from the model's generation config."""

    @abstractmethod
    def load_weights(self, folder: Path) -> None:
        """Replaces all weights, and empties the prefix cache."""

    def check(self, params: SamplingParams, longest_prompt: int) -> None:
        """Refuses a server that cannot give the run's answers, or their log-probabilities as the trainer has them."""
        longest = longest_prompt + params.max_new_tokens
        if self._context and longest > self._context:
            raise RolloutError(
                f"The server at {self.client.url} has a context of {self._context:,} tokens, and a rollout may have "
                f"{longest:,}. Start it with a longer one, or lower --max-new-tokens."
            )

    def load_adapter(self, name: str, folder: Path) -> None:
        """Loads an adapter. Its name must be new, so that no cached prefix belongs to it."""
        body = {"lora_name": name, "lora_path": str(folder), **self._adapter_settings}
        try:
            self.client.ask(f"{self.lora_paths}/load_lora_adapter", body)
        except ServerError as error:
            # An attempt whose reply was lost may have loaded it. The server then refuses the next.
            if error.status is None or name not in self.adapters():
                raise RolloutError(f"{error} It must see {folder} under that path. {self.lora_remedy}") from None

    def adapters(self) -> list[str]:
        return [card["id"] for card in _model_cards(self.client)[1:]]

    def unload_adapter(self, name: str, retry: bool = True) -> None:
        ask = self.client.ask if retry else self.client.ask_once
        try:
            ask(f"{self.lora_paths}/unload_lora_adapter", {"lora_name": name})
        except ServerError as error:
            if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):  # It is gone already.
                raise


class Vllm(Api):
    lora_paths = "/v1"
    lora_remedy = (
        "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank that is enough."
    )

    def __init__(self, client: Client, card: Mapping[str, Any], model_type: str) -> None:
        super().__init__(client, card)
        support = VLLM_SUPPORT[model_type]
        self.fuses_experts = support.layout == "fused"
        self._adapter_settings = {"is_3d_lora_weight": support.needs_mixed_format}

    def answer(self, ids: list[int], params: SamplingParams) -> Reply:
        body = {
            "model": self.adapter or self.base,
            "prompt": ids,
            "max_tokens": params.max_new_tokens,
            "seed": params.seed,
            "top_k": params.top_k,
            **_shared_settings(params),
            "watermarking": False,
            "logprobs": 0,
            "return_token_ids": True,
        }
        with _reading(self.client, "/v1/completions", body) as reply:
            (choice,) = reply["choices"]
            experts = choice.get("routed_experts")
            routing = np.load(io.BytesIO(base64.b64decode(experts))).ravel() if experts else None
            logprobs = [float(x) for x in choice["logprobs"]["token_logprobs"]]
            return Reply([int(x) for x in choice["token_ids"]], logprobs, choice["finish_reason"], routing)

    def load_weights(self, folder: Path) -> None:
        try:
            self.client.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        except ServerError as error:
            remedy = f"It must see {folder} under that path, and run with VLLM_SERVER_DEV_MODE=1."
            raise RolloutError(f"{error} {remedy}") from None
        for seconds in RETRY_SECONDS:
            with _reading(self.client, "/reset_prefix_cache", {}) as reply:
                if reply["success"]:
                    return
            time.sleep(seconds)
        raise RolloutError(
            f"The server at {self.client.url} cannot empty its prefix cache. Let it serve this run alone."
        )

    def check(self, params: SamplingParams, longest_prompt: int) -> None:
        super().check(params, longest_prompt)
        is_tempered = params.temperature not in (0, 1)
        is_truncated = params.top_k > 0 or params.top_p < 1
        if is_tempered and is_truncated:
            raise RolloutError(
                "vLLM gives no log-probabilities from after the temperature and before top-k and top-p. "
                "Give --temperature 1, or leave out --top-k and --top-p."
            )
        if is_tempered or is_truncated:
            # Where top-k has been applied, the one token that it keeps is certain.
            probe = self.answer([0], SamplingParams(max_new_tokens=1, temperature=1, top_k=1))
            if is_tempered != (probe.logprobs == [0]):
                mode = "processed_logprobs" if is_tempered else "raw_logprobs"
                option = "--temperature" if is_tempered else "--top-k or --top-p"
                raise RolloutError(f"With {option}, vLLM must be started with --logprobs-mode {mode}.")


class Sglang(Api):
    lora_paths = ""
    lora_remedy = "Start it with --enable-lora, --lora-target-modules all and a --max-lora-rank that is enough."

    def __init__(self, client: Client, card: Mapping[str, Any]) -> None:
        super().__init__(client, card)
        with _reading(client, "/server_info") as settings:
            self._returns_routing = bool(settings.get("enable_return_routed_experts"))

    def answer(self, ids: list[int], params: SamplingParams) -> Reply:
        settings = {"max_new_tokens": params.max_new_tokens, "sampling_seed": params.seed, "top_k": params.top_k or -1}
        body = {
            "input_ids": ids,
            "sampling_params": settings | _shared_settings(params),
            "lora_path": self.adapter,
            "return_logprob": True,
            "return_routed_experts": self._returns_routing,
        }
        with _reading(self.client, "/generate", body) as reply:
            facts = reply["meta_info"]
            experts = facts.get("routed_experts")
            routing = np.frombuffer(base64.b64decode(experts), np.int32) if experts else None
            tokens = [int(x[1]) for x in facts["output_token_logprobs"]]
            logprobs = [float(x[0]) for x in facts["output_token_logprobs"]]
            return Reply(tokens, logprobs, facts["finish_reason"]["type"], routing)

    def load_weights(self, folder: Path) -> None:
        try:
            self.client.ask("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": True})
        except ServerError as error:
            raise RolloutError(f"{error} It must see {folder} under that path.") from None


def _shared_settings(params: SamplingParams) -> dict[str, Any]:
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    stops = sorted(params.stop_ids)
    return {"temperature": params.temperature, "top_p": params.top_p, "stop_token_ids": stops, **neutral}


@contextmanager
def _reading(client: Client, path: str, body: Mapping[str, Any] | None = None) -> Iterator[Any]:
    """Yields the reply to a request, and refuses one that lacks what is read from it."""
    reply = client.ask(path, body)
    try:
        yield reply
    except (LookupError, TypeError, ValueError, AttributeError, EOFError):
        raise RolloutError(
            f"The server at {client.url} gave an unexpected reply to {path}: {client.quote(str(reply))}. "
            "Give --sampler-url a server of vLLM 0.36 or SGLang 1.0, or later."
        ) from None


def _model_cards(client: Client) -> list[dict[str, Any]]:
    """The base model's card, and then those of the adapters."""
    with _reading(client, "/v1/models") as reply:
        base, *adapters = (card for card in reply["data"] if card["id"])
        return [base, *adapters]


def connect(url: str, model_type: str) -> Api:
    client = Client(url)
    client.ask_once("/v1/models")  # A wrong address fails at once.
    card = _model_cards(client)[0]
    owner = str(card.get("owned_by"))
    if owner == "vllm":
        return Vllm(client, card, model_type)
    if owner == "sglang":
        return Sglang(client, card)
    raise RolloutError(
        f"The server at {url} calls itself {client.quote(owner)}. Give --sampler-url one of vLLM or SGLang."
    )
