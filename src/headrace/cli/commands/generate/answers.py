"""Answers the prompts of --data, as JSON lines on the standard output in the file's order. Progress goes to stderr."""

import json
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import redirect_stdout

from headrace.checkpoint.formats.hf_files import VOCABULARIES
from headrace.cli.commands.generate.loading import Generator
from headrace.cli.commands.generate.request import GenerateRequest
from headrace.cli.commands.output import write_lines
from headrace.data.prompts import Prompt, PromptReader
from headrace.data.read.notes import Notes, counted
from headrace.engine.sampler.requests import Answer, Request
from headrace.model.decoding import check_last_token
from headrace.train.logs.display import Display
from headrace.train.model_source import image_reader


def _read_prompts(request: GenerateRequest, generator: Generator, display: Display) -> list[Prompt]:
    notes = Notes(generator.options.skip_invalid)
    reader = PromptReader(
        options=generator.options,
        vocab_size=generator.spec.vocab_size,
        context=generator.context,
        tokenizer=lambda: generator.source.tokenizer,
        template=generator.template,
        images=image_reader(generator.source, generator.spec, generator.options),
        raw=request.raw,
        system=request.system,
    )
    with display.phase("Tokenising", announce=False):
        prompts = reader.read(notes)
    for sentence in (*notes.sentences(), *(f"Skipped {place}: {cause}." for place, cause in notes.refused)):
        display.warn(sentence)
    return prompts


def _line(prompt: Prompt, answer: Answer, generator: Generator) -> str:
    """The record with its answer, which is a list of ids if the model has no tokenizer."""
    has_tokenizer = generator.source.tokenizer_files.keys() & VOCABULARIES
    completion = generator.text_of(answer) if has_tokenizer else answer.without_stop
    record = prompt.columns | {"completion": completion, "finish_reason": answer.finish_reason}
    return json.dumps(record, default=str)  # A Parquet file may hold dates.


def _take_finished(answers: deque[Answer]) -> Iterator[Answer]:
    while answers and answers[0].finish_reason:
        yield answers.popleft()


def run_answers(request: GenerateRequest) -> None:
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        display = Display(0)
        generator = Generator(request)
        prompts = _read_prompts(request, generator, display)
        numbers = range(request.num_generations)
        for prompt in prompts:
            check_last_token(f"The prompt of {prompt.place}", len(prompt.ids), prompt.images)
        requests = [Request(x.ids, index, numbers, generator.params, x.images) for index, x in enumerate(prompts)]
        generator.expect_images(requests)
        total = len(requests) * len(numbers)
        reasons: list[str] = []
        # On a terminal the answers themselves show the progress, and a bar would overwrite them.
        phase = display.phase(f"Sampling {counted(total, 'answer')}", announce=False, bar=not output.isatty())
        with phase as advance, generator.turn(requests) as decoding:
            unwritten = deque(answer for each in requests for answer in decoding.add(each))
            while decoding.busy:
                reasons += [answer.finish_reason for answer in decoding.step() if answer.finish_reason]
                advance(len(reasons), total)
                write_lines(output, (_line(prompts[x.request.index], x, generator) for x in _take_finished(unwritten)))
        if "length" in reasons:
            cut = reasons.count("length")
            display.say(f"{cut:,} of {total:,} answers did not stop within --max-new-tokens {request.max_new_tokens}.")
