"""A tiny tokenizer, chat templates that mimic the habits of real ones, and ways to read rows back."""

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from headrace.config import Options
from headrace.data import IGNORE
from headrace.data.notes import Notes
from headrace.data.records import read_records
from headrace.data.sources import find_sources

VOCAB_SIZE = 300

PLAIN = (
    "{{ bos_token }}{% for m in messages %}{{ '<turn>' + m.role + '\n' + m.content + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"
)
TRIMMING = PLAIN.replace("m.content", "m.content | trim")
NO_GENERATION_PROMPT = PLAIN.replace("add_generation_prompt", "false")

# Only answers after the last user message keep their reasoning, and get an empty block if they have none.
THINKING = """
{%- set state = namespace(last_query=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_query = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<turn>tools\n' + tools | tojson + '<end>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<turn>' + m.role + '\n' }}
    {%- if m.role == 'assistant' %}
        {%- set parts = m.content.split('</think>') %}
        {%- if loop.index0 > state.last_query %}
            {{- '<think>' + (parts[0].replace('<think>', '') if parts[1:] else m.reasoning or '') + '</think>' }}
        {%- endif %}
        {{- parts[-1] }}
        {%- for call in m.tool_calls %}{{ '<call>' + call.function.name + '</call>' }}{% endfor %}
    {%- else %}
        {{- m.content }}
    {%- endif %}
    {{- '<end>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"""

# No role headers and no generation prompt, and the system message moves into the last user message.
INST = """
{%- set system = messages[0].content + '\n' if messages[0].role == 'system' else '' %}
{%- set last_user = messages | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'user' %}{{ '[INST] ' + (system if m is sameas last_user else '') + m.content + '[/INST]' }}
    {%- elif m.role == 'assistant' %}{{ ' ' + m.content | trim + eos_token }}
    {%- endif %}
{%- endfor %}"""

# Answers go to channels. Only a turn's first call is written, and its result is headed by its name. The last answer has
# a terminator of its own, and reasoning is dropped from every turn that a later plain answer follows.
CHANNELS = """
{%- set state = namespace(called=none) %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}
        {%- if m.thinking and not later | list %}{{ '<turn>assistant:think ' + m.thinking + '<end>' }}{% endif %}
        {%- if m.tool_calls %}
            {%- set state.called = m.tool_calls[0].function.name %}
            {{- '<turn>assistant>' + state.called + m.tool_calls[0].function.arguments | tojson + '<bot>' }}
        {%- else %}
            {{- '<turn>assistant:final ' + m.content + (eos_token if loop.last else '<end>') }}
        {%- endif %}
    {%- else %}
        {{- '<turn>' + (state.called if m.role == 'tool' else m.role) + ':' + m.content + '<end>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<turn>assistant' }}{% endif %}"""

# Calls are written only where the content is null, from arguments in a string. No header follows a tool's result.
STRING_CALLS = """
{%- for m in messages %}
    {%- if m.role == 'user' %}{{ '<turn>' + m.content + '<bot>' }}
    {%- elif m.role == 'tool' %}{{ '(' + m.content + ')' }}
    {%- elif m.content is none %}
        {%- for call in m.tool_calls %}{{ call.function.name + call.function.arguments }}{% endfor %}{{ eos_token }}
    {%- else %}{{ m.content.split('</think>')[-1] + eos_token }}
    {%- endif %}
{%- endfor %}"""


def tiny_tokenizer(template=None, adds="<s> $A", greedy_header=False, **special):
    """A token for each byte, and two merges that can join an answer to the text before it. Pad is EOS."""
    merges = [("Ġ", "y"), ("Ċ", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(merge) for merge in merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<turn>", "<end>", AddedToken("<bot>", rstrip=greedy_header)])
    ends = [(token, core.token_to_id(token)) for token in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=ends)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", **special}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def chat(*contents, **fields):
    """A record whose messages alternate between user and assistant. A dict stands for a whole message."""
    roles = ("user", "assistant")
    messages = [c if isinstance(c, dict) else {"role": roles[i % 2], "content": c} for i, c in enumerate(contents)]
    return {"messages": messages, **fields}


def read(name, **options):
    """The records in what `--data` would call `name`."""
    sources = find_sources([str(name)], Notes())
    return [record for source in sources for record in read_records(source, Options(**options), VOCAB_SIZE, Notes())]


def documents(rows):
    """Every document as (tokens, targets), sorted."""
    batch = rows.take(np.arange(len(rows)))
    found = []
    for row, start in np.argwhere((batch.positions == 0) & (batch.lengths > 0)):
        span = slice(start, start + batch.lengths[row, start])
        found.append((batch.tokens[row, span].tolist(), batch.targets[row, span].tolist()))
    return sorted(found)


def marked(rows, tokenizer):
    """Every document as text, with each run of predicted tokens between « and »."""
    texts = []
    for tokens, targets in documents(rows):
        assert all(target in (IGNORE, token) for target, token in zip(targets, [*tokens[1:], IGNORE], strict=True))
        pieces = [tokenizer.decode([token]) for token in tokens]
        pieces = [p if t == IGNORE else f"«{p}»" for p, t in zip(pieces, [IGNORE, *targets[:-1]], strict=True)]
        texts.append("".join(pieces).replace("»«", ""))
    return sorted(texts)
