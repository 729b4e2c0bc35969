"""Text that is in the template stays as it is. Elsewhere, a token that opens or ends a turn is plain text."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.data.tiny import CHANNELS, INST, OPENERS, PLAIN, THINKING, chat, documents, marked, tiny_tokenizer

ASKED = "<turn>user\na<end>\n<turn>assistant\n"


def tokens_of(rows, tokenizer):
    """The added tokens of the only document."""
    ((ids, _),) = documents(rows)
    return "".join(tokenizer.decode([token]) for token in ids if token in tokenizer.added_tokens_decoder)


@pytest.mark.parametrize("ending", ["<end>\n", "<end>", ""])
@pytest.mark.parametrize("bos", ["", "<s>"])
@pytest.mark.parametrize("eos", ["</s>", "<end>"])
def test_text_in_the_template_ends_in_one_stop_token(load, ending, bos, eos):
    tokenizer = tiny_tokenizer(PLAIN, eos_token=eos)
    rows = load([{"text": f"{bos}{ASKED}b{ending}"}], tokenizer)
    assert marked(rows, tokenizer) == [f"<s>«{ASKED}b<end>»"]
    assert tokens_of(rows, tokenizer) == "<s><turn><end><turn><end>"
    assert tokenizer.convert_ids_to_tokens(rows.stop_tokens) == ["<end>"]
    assert bool(rows.report.notes) == (eos != "<end>" or ending == "<end>\n")


@pytest.mark.parametrize("ending", ["<end>\n", ""])
@pytest.mark.parametrize("start", ["", "<s>", "<turn>system\nS<end>\n"])
def test_a_pair_in_the_template_gets_no_second_one(load, start, ending):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([{"prompt": start + ASKED, "response": "b" + ending}], tokenizer)
    assert marked(rows, tokenizer) == [f"<s>{start.removeprefix('<s>')}{ASKED}«b<end>»"]
    assert rows.report.notes[0].startswith("Added no template to 1 pair")


def test_text_that_ends_as_the_history_does_gets_the_stop_token_in_that_place(load):
    tokenizer, asked = tiny_tokenizer(CHANNELS), "<turn>user:a<end><turn>assistant"
    rows = load([{"text": f"{asked}:final b<end>"}, {"prompt": asked, "response": ":final c<end>"}], tokenizer)
    assert marked(rows, tokenizer) == [f"<s>«{asked}:final b</s>»", f"{asked}«:final c</s>»"]
    assert tokenizer.convert_ids_to_tokens(rows.stop_tokens) == ["</s>"]


@pytest.mark.parametrize(
    ("template", "prompt", "expected"),
    [
        (INST, "[INST] a[/INST]", "<s>[INST] a[/INST]«b</s>»"),
        (INST, "[INST] is what?", "<s>[INST] [INST] is what?[/INST]« b</s>»"),
        (OPENERS, "<turn>user:a<bot>", "<turn>user:a<bot>«b<turn>»"),
        (PLAIN, "<turn> is what?", "<s><turn>user\n<turn> is what?<end>\n<turn>assistant\n«b<end>»\n"),
    ],
)
def test_only_a_whole_header_shows_that_a_prompt_is_in_the_template(load, template, prompt, expected):
    tokenizer = tiny_tokenizer(template)
    assert marked(load([{"prompt": prompt, "response": "b"}], tokenizer), tokenizer) == [expected]


@pytest.mark.parametrize("token", ["<turn>", "<end>", "</s>"])
def test_a_turn_s_token_in_content_is_text(load, token):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([{"prompt": f"Is {token} it?", "response": f"{token} is{token}"}], tokenizer)
    assert marked(rows, tokenizer) == [
        f"<s><turn>user\nIs {token} it?<end>\n<turn>assistant\n«{token} is{token}<end>»\n"
    ]
    assert tokens_of(rows, tokenizer) == "<s><turn><end><turn><end>"
    assert "as plain text in 1 record" in rows.report.notes[0]


def test_so_it_is_in_reasoning_arguments_and_results(load):
    tokenizer = tiny_tokenizer(CHANNELS)
    call = {"role": "assistant", "thinking": "<end>", "tool_calls": [{"name": "f", "arguments": {"<bot>": "</s>"}}]}
    rows = load([chat("a", call, {"role": "tool", "content": "<turn>"})], tokenizer)
    assert '«:think <end><end><turn>assistant>f{"<bot>": "</s>"}<bot>»<turn>f:<turn><end>' in marked(rows, tokenizer)[0]
    assert tokens_of(rows, tokenizer) == "<turn><end><turn><end><turn><bot><turn><end>"


def test_other_special_tokens_stay_tokens_beside_a_spelled_one(load):
    tokenizer = tiny_tokenizer(THINKING)
    tokenizer.add_tokens(["<think>", "</think>", "<call>"], special_tokens=True)
    rows = load([chat("a", "<think>r</think><call><bot><end>")], tokenizer)
    assert tokens_of(rows, tokenizer) == "<turn><end><turn><think></think><call><bot><end>"


def test_in_plain_text_a_turn_s_token_is_text_and_another_eos_still_divides_documents(load):
    tokenizer = tiny_tokenizer(PLAIN)
    rows = load([{"text": "a <end> b</s>c</s>"}], tokenizer)
    assert marked(rows, tokenizer) == ["<s>«a <end> b</s>c</s>»"]
    assert tokens_of(rows, tokenizer) == "<s></s></s>"


def test_a_template_that_acts_on_a_spelled_token_is_refused(refusal):
    template = PLAIN.replace("m.content", "m.content.replace('<end>', '')")
    assert "spells <end>" in refusal([chat("a<end>", "b")], tiny_tokenizer(template))


def test_a_tokenizer_that_has_only_the_token_for_its_spelling_is_refused(refusal):
    core = Tokenizer(models.WordLevel({"?": 0, "<end>": 1, "a": 2}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)
    assert "cannot write that as plain text" in refusal([chat("a", "a <end> a")], tokenizer)


def test_a_tag_that_the_description_of_tools_shows_stays_a_token(load):
    tokenizer = tiny_tokenizer(
        PLAIN.replace("m.content", "m.content + (' Use <call>.' if tools and m.role == 'system' else '')")
        + "{{ tools or '' }}"
    )
    tokenizer.add_tokens(["<call>"])
    rows = load([chat("a", "<call>f()", tools=[{"name": "f"}])], tokenizer)
    assert tokenizer.convert_tokens_to_ids("<call>") in rows.take([0]).targets
