"""A server on the loopback address with the routes of vLLM or SGLang. transformers answers, from what it was handed."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.oracle import load_tensors


class Refusal(Exception):
    """Its arguments are the status and the reply."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, reply = self.server.respond(self.path, body, self.headers.get("Authorization"))
        if status is None:
            return  # The connection closes without a reply.
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    """`faults` maps a path to functions that each change one (status, reply). `log` has (path, body, reply)."""

    request_queue_size = 64

    def __init__(self, kind, model, scratch, key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.kind, self.base, self.scratch, self.key = kind, model, scratch, key
        self.models = {"base": self._load(model)}
        self.is_deaf = False  # It then accepts new weights, and keeps the old.
        self.context = 512
        self.faults, self.log = {}, []
        self._lock = threading.Lock()
        vllm = {"/v1/completions": self._completions, "/collective_rpc": self._reload_weights}
        vllm |= {"/v1/load_lora_adapter": self._load_adapter, "/v1/unload_lora_adapter": self._unload_adapter}
        vllm |= {"/reset_prefix_cache": lambda _: {"success": True}}
        sglang = {"/generate": self._generate, "/update_weights_from_disk": lambda x: self._replace(x["model_path"])}
        sglang |= {"/load_lora_adapter": self._load_adapter, "/unload_lora_adapter": self._unload_adapter}
        sglang |= {"/server_info": lambda _: {"enable_return_routed_experts": True}}
        self.routes = {"/v1/models": self._models} | (sglang if kind == "sglang" else vllm)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def bodies(self, path):
        return [body for own, body, _ in self.log if own == path]

    def respond(self, path, body, authorization):
        with self._lock:
            try:
                if self.key and authorization != f"Bearer {self.key}":
                    raise Refusal(401, {"error": "Unauthorized"})
                if path not in self.routes:
                    raise Refusal(404, {"detail": "Not Found"})
                status, reply = 200, self.routes[path](body)
            except Refusal as refusal:
                status, reply = refusal.args
            self.log.append((path, body, reply))
            return self.faults[path].pop(0)(status, reply) if self.faults.get(path) else (status, reply)

    def _load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")

    def _models(self, _):
        cards = [{"id": name, "owned_by": self.kind, "max_model_len": self.context} for name in self.models]
        return {"object": "list", "data": cards}

    def _replace(self, folder):
        if not self.is_deaf:
            self.models["base"] = self._load(folder)
        return {"success": True}

    def _reload_weights(self, body):
        assert body["method"] == "reload_weights"
        self._replace(body["kwargs"]["weights_path"])
        return {"results": [None]}

    def _load_adapter(self, body):
        """Merges it into the base, by the published names."""
        if body["lora_name"] in self.models:
            raise Refusal(400, {"error": "already loaded"})
        folder = Path(body["lora_path"])
        settings = json.loads((folder / "adapter_config.json").read_text())
        weights, factors = load_tensors(self.base), load_tensors(folder)
        for name in (name for name in factors if ".lora_A." in name and not self.is_deaf):
            delta = factors[name.replace("lora_A", "lora_B")] @ factors[name] * settings["lora_alpha"] / settings["r"]
            weights[name.removeprefix("base_model.model.").replace(".lora_A", "")] += delta
        merged = self.scratch / body["lora_name"]
        merged.mkdir()
        save_file(weights, merged / "model.safetensors", {"format": "pt"})
        (merged / "config.json").write_bytes((self.base / "config.json").read_bytes())
        self.models[body["lora_name"]] = self._load(merged)
        return "Success"

    def _unload_adapter(self, body):
        if self.models.pop(body["lora_name"], None) is None:
            raise Refusal(404, {"error": "cannot be found"})
        return "Success"

    @torch.no_grad()
    def _sample(self, name, prompt, most, seed, settings):
        """The tokens, their log-probabilities, the finish reason, and the experts in all layers."""
        model, noise = self.models[name], torch.Generator().manual_seed(seed)
        tokens, logprobs = [], []
        while len(tokens) < most and not set(tokens) & set(settings["stop_token_ids"]):
            output = model(torch.tensor([prompt + tokens]), output_router_logits=True, use_cache=False)
            scores = (output.logits[0, -1] / settings["temperature"]).log_softmax(-1)
            tokens.append(torch.multinomial(scores.exp(), 1, generator=noise).item())
            logprobs.append(scores[tokens[-1]].item())
        config = model.config
        routing = np.zeros((len(prompt + tokens) - 1, config.num_hidden_layers, config.num_experts_per_tok), np.int32)
        sparse = [number for number, layer in enumerate(model.model.layers) if hasattr(layer.mlp, "experts")]
        for layer, logits in zip(sparse, output.router_logits, strict=True):
            routing[:, layer] = logits.topk(config.num_experts_per_tok).indices
        return tokens, logprobs, "stop" if tokens[-1] in settings["stop_token_ids"] else "length", routing

    def _completions(self, body):
        tokens, logprobs, reason, routing = self._sample(
            body["model"], body["prompt"], body["max_tokens"], body["seed"], body
        )
        file = io.BytesIO()
        np.save(file, routing.astype(np.uint8))
        choice = {"index": 0, "text": "", "token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}
        choice |= {"finish_reason": reason, "routed_experts": base64.b64encode(file.getvalue()).decode()}
        return {"model": body["model"], "choices": [choice], "usage": {"completion_tokens": len(tokens)}}

    def _generate(self, body):
        own = body["sampling_params"]
        tokens, logprobs, reason, routing = self._sample(
            body["lora_path"] or "base", body["input_ids"], own["max_new_tokens"], own["sampling_seed"], own
        )
        facts = {"output_token_logprobs": [[x, token, None] for x, token in zip(logprobs, tokens, strict=True)]}
        facts |= {"finish_reason": {"type": reason}, "routed_experts": base64.b64encode(routing.tobytes()).decode()}
        return {"text": "", "output_ids": tokens, "meta_info": facts}
