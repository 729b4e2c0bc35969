"""Answers a prompt, or each line of the standard input in turn. Only answers go to the standard output."""

import datetime
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from headrace.checkpoint.convert.source_weights import describe_weights
from headrace.checkpoint.read.adapter import StoredAdapter
from headrace.checkpoint.read.adapter_folder import AdapterFolder
from headrace.checkpoint.read.source import Source
from headrace.cli.commands.generate.loading import load_model
from headrace.cli.commands.generate.request import Request
from headrace.data.chat.template import Template, find_template
from headrace.data.read.files import Place
from headrace.data.schemas.kinds import Chat
from headrace.errors import UserError, one_line
from headrace.runtime.device import choose_device


def _open(request: Request) -> tuple[Source, StoredAdapter | None]:
    options = request.options
    source = Source(options.model, options.tokenizer, options.revision)
    if source.bare:
        raise UserError(f"{options.model} is a config, which has no weights. Give a model folder or a hub id.")
    if not options.adapter:
        return source, None
    family, model = describe_weights(source.config)
    adapter = StoredAdapter(AdapterFolder(options.adapter), family.names, model.spec)
    return adapter.folder.over(source), adapter


def _generation_config(
    request: Request, own: GenerationConfig, more_stops: list[int], eos: int | None
) -> GenerationConfig:
    """The generation config. It takes only the stop tokens, top-k and top-p from the model's own."""
    stops = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    stops = [token for token in (*stops, *more_stops) if token is not None] or ([] if eos is None else [eos])
    sampling = {"temperature": request.temperature, "top_k": own.top_k or 0, "top_p": own.top_p or 1.0}
    return GenerationConfig(
        max_new_tokens=request.max_new_tokens,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
        do_sample=request.temperature > 0,
        **(sampling if request.temperature else {}),
    )


class _Conversation:
    """A chat's messages so far, and the model, which is loaded at the first answer."""

    def __init__(self, request: Request) -> None:
        options = request.options
        self.request = request
        self.device = choose_device(options.device)
        self.source, self.adapter = _open(request)
        self.tokenizer = self.source.tokenizer
        self.template = find_template(options.chat_template)
        self.chats = not request.raw and bool(self.template or self.tokenizer.chat_template)
        if request.is_chat and not self.chats:
            raise UserError(f"{options.model} has no chat template. Give --chat-template, or only a --prompt.")
        self.messages, self.tools = request.history()
        if options.chat_template_kwargs:
            template = Template(self.tokenizer, datetime.date.today(), self.template, options.chat_template_kwargs)
            template.check_settings(Chat(Place(options.model), self.messages, self.tools))
        self._model: Any = None

    def _load(self) -> Any:
        options = self.request.options
        model = load_model(self.source, self.adapter, options.given.get("dtype"))
        stops = self.adapter.folder.stop_tokens if self.adapter else []
        model.generation_config = _generation_config(
            self.request, model.generation_config, stops, self.tokenizer.eos_token_id
        )
        torch.manual_seed(options.seed)
        return model.to(self.device).eval()

    def _encode(self, prompt: str | None) -> list[int]:
        if not self.chats:
            return list(self.tokenizer(prompt)["input_ids"])
        if prompt is not None:
            self.messages.append({"role": "user", "content": prompt})
        settings = {"tools": self.tools, "chat_template": self.template, "add_generation_prompt": True}
        try:
            more = self.request.options.chat_template_kwargs or {}
            text = self.tokenizer.apply_chat_template(self.messages, tokenize=False, **settings, **more)
        except Exception as error:  # A template may raise anything.
            raise UserError(f"The chat template refuses this chat: {one_line(error)}. Correct the chat.") from error
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def answer(self, prompt: str | None) -> str:
        """The model's answer, without its stop token. Other special tokens stay, since they may open a tool call."""
        tokens = self._encode(prompt)
        if not tokens:
            raise UserError("The prompt has no tokens. Give some text to continue.")
        self._model = self._model or self._load()
        inputs = torch.tensor([tokens], device=self.device)
        new = self._model.generate(inputs, attention_mask=torch.ones_like(inputs))[0, len(tokens) :].tolist()
        if new[-1] in (self._model.generation_config.eos_token_id or ()):
            new.pop()
        else:
            print(f"The answer did not stop within --max-new-tokens {self.request.max_new_tokens}.", file=sys.stderr)
        text = str(self.tokenizer.decode(new, clean_up_tokenization_spaces=False))
        self.messages.append({"role": "assistant", "content": text})
        return text


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


def run_generate(request: Request) -> None:
    conversation = _Conversation(request)
    answered = False
    awaits_answer = bool(conversation.messages) and conversation.messages[-1]["role"] not in ("system", "assistant")
    try:
        for prompt in [request.prompt] if request.prompt is not None or awaits_answer else _lines():
            print(conversation.answer(prompt), flush=True)
            answered = True
    except torch.OutOfMemoryError:
        raise UserError(f"{request.options.model} does not fit the GPU in transformers. Give --device cpu.") from None
    if not answered and not sys.stdin.isatty():
        raise UserError("There is nothing to answer. Give --prompt, or a line for each turn on the standard input.")
