"""The model of `headrace generate`, opened in this process."""

import torch

from headrace.cli.commands.generate.loading import Generator
from headrace.cli.commands.generate.request import GenerateRequest
from headrace.config import Options
from headrace.engine.sampler.requests import Request


def open_generator(model, adapter=None, **options):
    """It draws one token, greedily. An option that is None is not given."""
    options = {"adapter": adapter and str(adapter), "device": "cpu", "dtype": "float32"} | options
    given = Options(model=str(model), **{name: value for name, value in options.items() if value})
    unset = dict.fromkeys(("prompt", "system", "chat", "top_p", "top_k"))
    return Generator(
        GenerateRequest(options=given, raw=True, max_new_tokens=1, temperature=0, num_generations=1, **unset)
    )


def assert_generates(model, adapter, tokens, logits):
    """After each prefix of `tokens`, the next token and its log-probability are those of `logits`."""
    generator = open_generator(model, adapter)
    requests = [Request(tokens[: n + 1].tolist(), n, range(1), generator.params) for n in range(len(tokens))]
    with generator.turn(requests) as decoding:
        answers = [answer for request in requests for answer in decoding.add(request)]
        while decoding.busy:
            decoding.step()
    logprobs, likeliest = logits.detach().log_softmax(-1).max(-1)
    assert [answer.tokens[0] for answer in answers] == likeliest.tolist()
    torch.testing.assert_close(torch.tensor([answer.logprobs[0] for answer in answers]), logprobs, rtol=1e-5, atol=1e-5)
