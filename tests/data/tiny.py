"""A tiny tokenizer, chat templates that mimic the habits of real ones, and ways to read sequences back."""

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from headrace.config import Options
from headrace.data import IGNORE
from headrace.data.blend import open_data
from headrace.data.load import Data
from headrace.data.packing.mixture import Mixture
from headrace.data.read.notes import Notes
from headrace.data.read.sources import find_sources
from headrace.data.schemas.records import read_records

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
        {%- for call in m.tool_calls %}{{ '<call>' ~ call.function.name ~ (call.function.arguments or '') }}</call>
        {%- endfor %}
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
# a terminator of its own. Reasoning is kept there, and in calls that no plain answer follows.
CHANNELS = """
{%- set state = namespace(called=none) %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') %}
        {%- set is_kept = loop.last or (m.tool_calls and not later | list) %}
        {%- if m.thinking and is_kept %}{{ '<turn>assistant:think ' + m.thinking + '<end>' }}{% endif %}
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

# No token closes a turn: the model stops by opening the user's or a tool's. Only the latest answers keep reasoning.
OPENERS = """
{%- set state = namespace(last_query=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_query = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {{- '<bot><think>' + (m.reasoning or '' if loop.index0 > state.last_query else '') + '</think>' + m.content }}
        {%- for c in m.tool_calls %}{{ '(' + c.function.name + c.function.arguments | tojson + ')' }}{% endfor %}
    {%- else %}
        {{- ('<end>' if m.role == 'tool' else '<turn>' + m.role + ':') + m.content }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<bot>{% endif %}"""

# Questions and plain answers must alternate. The tools move to the last question, and calls have no text.
ALTERNATING = """
{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
    {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- endfor %}
{%- set last_user = messages | selectattr('role', 'eq', 'user') | list | last %}
{%- for m in messages %}
    {%- if m.role != 'assistant' %}
        {{- (tools | tojson if tools and m is sameas last_user else '') + '<turn>' + m.content + '<bot>' }}
    {%- elif m.tool_calls %}{{ m.tool_calls | map(attribute='function') | list | tojson + eos_token }}
    {%- else %}{{ m.content + eos_token }}
    {%- endif %}
{%- endfor %}"""

# A switch turns reasoning on. Without it, the prompt differs from the header. Results are counted against their calls.
SWITCHED = """
{%- set state = namespace(last_query=0, open=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_query = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {%- set state.open = m.tool_calls | length %}
        {{- '<bot>' + ('<think>' + (m.reasoning or '') if thinking and loop.index0 > state.last_query else '') }}
        {{- '</think>' + m.content }}
        {%- for c in m.tool_calls %}{{ '(' + c.function.name + c.function.arguments | tojson + ')' }}{% endfor %}
        {{- eos_token }}
    {%- elif m.role == 'tool' %}
        {%- set state.open = state.open - 1 %}
        {{- '[' + m.content + (']' if state.open else '].') }}
    {%- else %}{{ '<turn>' + m.content }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<bot><think>' + ('' if thinking else '</think>') }}{% endif %}"""

# As Gemma 4: unless thinking is on, the prompt ends in an empty thought that no history has. Results lie within the
# answer's turn, and of a schema only the names and descriptions are written.
CLOSED_THOUGHT = """
{%- set state = namespace(last_query=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.last_query = loop.index0 %}{% endif %}{% endfor %}
{{- '<turn>think<end>' if enable_thinking }}
{%- for tool in tools or [] %}
    {{- '<turn>declare ' + tool.function.name + ' ' + tool.function.description | default('') }}
    {%- for name, schema in (tool.function.parameters or {}).get('properties', {}).items() %}
        {{- ' ' + name + ':' + schema.description | default('') }}
    {%- endfor %}<end>
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'assistant' %}
        {{- '<turn>model:' if loop.first or loop.previtem.role != 'tool' }}
        {{- '<idea>' + m.reasoning + '</idea>' if m.reasoning and loop.index0 > state.last_query }}{{ m.content }}
        {%- for c in m.tool_calls %}{{ '<call>' + c.function.name + c.function.arguments | tojson }}{% endfor %}
        {{- '<bot>' if m.tool_calls else '<end>' }}
    {%- elif m.role == 'tool' %}{{ '<result>' + m.content + '</result>' }}
    {%- else %}{{ '<turn>' + m.role + ':' + m.content + '<end>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<turn>model:' + ('' if enable_thinking else '<idea></idea>') }}
{%- endif %}"""

# As Kimi K2.5: a call is written with its id and without its name. Reasoning is kept only after the last plain answer,
# so never in that answer itself, and the prompt opens a think block.
CALLS_BY_ID = """
{%- set state = namespace(last_plain=-1) %}
{%- for m in messages %}
    {%- if m.role == 'assistant' and not m.tool_calls %}{% set state.last_plain = loop.index0 %}{% endif %}
{%- endfor %}
{%- if tools %}{{ '<turn>tools<bot>' + tools | tojson + '<end>' }}{% endif %}
{%- for m in messages %}
    {{- '<turn>' + (m.name or m.role) + '<bot>' }}
    {%- if m.role == 'assistant' %}
        {{- '<think>' + (m.reasoning or '' if loop.index0 > state.last_plain else '') + '</think>' }}
    {%- endif %}
    {{- 'for ' ~ m.tool_call_id ~ ': ' if m.role == 'tool' }}{{ m.content }}
    {%- for c in m.tool_calls %}{{ '<call>' ~ c.id ~ ' ' ~ c.function.arguments | tojson }}{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<turn>assistant<bot><think>{% endif %}"""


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
    """Every document as text, with each run of targets between « and ». `a→b` is the target b where the input has a."""
    texts = []
    for tokens, targets in documents(rows):
        pieces = []
        for token, target in zip(tokens, [IGNORE, *targets[:-1]], strict=True):
            piece = tokenizer.decode([token])
            piece += "" if target in (IGNORE, token) else f"→{tokenizer.decode([target])}"
            pieces.append(piece if target == IGNORE else f"«{piece}»")
        texts.append("".join(pieces).replace("»«", ""))
    return sorted(texts)


def load_rows(files, options, vocab_size, tokenizer, progress=None):
    """The packed sequences of all of `files`."""
    return Data(Mixture(files), options, vocab_size, tokenizer, progress).pack(options)


def load_data(options, vocab_size, tokenizer):
    """The sequences to train on, and those that are held out."""
    data, other = open_data(options, vocab_size, tokenizer)
    return data.pack(options), data.pack_eval(other, options)
