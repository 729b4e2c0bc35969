"""Chats: the ids are the template's, and the targets are the answers with their terminators."""

import datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.tiny import (
    CHANNELS,
    INST,
    NO_GENERATION_PROMPT,
    PLAIN,
    STRING_CALLS,
    THINKING,
    TRIMMING,
    chat,
    documents,
    marked,
    tiny_tokenizer,
)

SYSTEM = {"role": "system", "content": "S"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
RESULT = {"role": "tool", "content": "7"}


def each_turn(user, assistant, prompt=""):
    """A template from two expressions of the content `c`, and a generation prompt."""
    return (
        "{% for m in messages %}{% set c = m.content %}"
        f"{{{{ ({user}) if m.role == 'user' else ({assistant}) }}}}{{% endfor %}}"
        f"{{{{ '{prompt}' if add_generation_prompt }}}}"
    )


@pytest.fixture
def shown(load):
    def run(template, record, **options):
        tokenizer = tiny_tokenizer(template)
        (text,) = marked(load([record], tokenizer, **options), tokenizer)
        return text

    return run


@pytest.mark.parametrize("template", [PLAIN, TRIMMING, NO_GENERATION_PROMPT], ids=["plain", "trims", "no prompt"])
def test_every_answer_and_its_terminator_are_targets_and_nothing_else(shown, template):
    assert shown(template, chat("a", "b", "c", "d", "e")) == (
        "<s><turn>user\na<end>\n<turn>assistant\n«b<end>»\n<turn>user\nc<end>\n<turn>assistant\n«d<end>»\n"
        "<turn>user\ne<end>\n"
    )


@pytest.mark.parametrize("template", [PLAIN, THINKING, INST], ids=["plain", "thinking", "inst"])
def test_ids_are_those_of_the_whole_conversation(load, template):
    tokenizer, record = tiny_tokenizer(template), chat("héllo 水", "yes", "c", "<think>r</think>d")
    ((tokens, _),) = documents(load([record], tokenizer))
    assert tokens == tokenizer.apply_chat_template(record["messages"])["input_ids"]
    assert tokens.count(tokenizer.bos_token_id) <= 1


def test_answers_are_found_whatever_they_say(load):
    tokenizer = tiny_tokenizer(TRIMMING)
    words = st.sampled_from(["yes", " ", "\n", "assistant", "<end>", "<turn>", "HeadraceMarker", "X"])

    @settings(derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.lists(words, max_size=3).map("".join).filter(str.strip), min_size=2, max_size=5))
    def check(contents):
        turns = [
            f"<turn>assistant\n«{content.strip()}<end>»\n" if index % 2 else f"<turn>user\n{content.strip()}<end>\n"
            for index, content in enumerate(contents)
        ]
        assert marked(load([chat(*contents)], tokenizer), tokenizer) == ["<s>" + "".join(turns)]

    check()


def test_an_answer_that_the_prompt_quotes_is_a_target_only_as_the_answer(shown):
    assert shown(PLAIN, chat("no", "no")) == "<s><turn>user\nno<end>\n<turn>assistant\n«no<end>»\n"


def test_characters_of_several_tokens_are_targets_whole(load):
    tokenizer = tiny_tokenizer(PLAIN)
    ((_, targets),) = documents(load([chat("水🌊", "🌊é")], tokenizer))
    assert tokenizer.decode([target for target in targets if target >= 0]) == "🌊é<end>"


def test_a_chat_may_open_with_the_assistant(shown):
    assert shown(PLAIN, chat({"role": "assistant", "content": "hi"})) == "<s><turn>assistant\n«hi<end>»\n"


def test_the_empty_think_block_of_the_last_turn_is_part_of_the_answer(shown):
    assert shown(THINKING, chat("a", "b", "c", "d")) == (
        "<turn>user\na<end>\n<turn>assistant\n«b<end>»\n<turn>user\nc<end>\n<turn>assistant\n«<think></think>d<end>»\n"
    )


def test_each_answer_follows_what_the_generation_prompt_supplies(load):
    tokenizer = tiny_tokenizer(THINKING.replace("{{ '<turn>assistant\n' }}", "{{ '<turn>assistant\n<think>' }}"))
    texts = marked(load([chat("a", "b", "c", "<think>s</think>d")], tokenizer), tokenizer)
    assert sorted(texts, key=len) == [
        "<turn>user\na<end>\n<turn>assistant\n<think>«</think>b<end>»\n",
        "<turn>user\na<end>\n<turn>assistant\nb<end>\n<turn>user\nc<end>\n<turn>assistant\n<think>«s</think>d<end>»\n",
    ]


def test_tools_and_other_message_keys_reach_the_template(shown):
    answer = {"role": "assistant", "content": "b", "reasoning": "r"}
    assert shown(THINKING, chat("a", CALL, {"role": "tool", "content": "7"}, answer, tools=[{"name": "f"}])) == (
        '<turn>tools\n[{"type": "function", "function": {"name": "f"}}]<end>\n<turn>user\na<end>\n'
        "<turn>assistant\n«<think></think><call>f</call><end>»\n<turn>tool\n7<end>\n"
        "<turn>assistant\n«<think>r</think>b<end>»\n"
    )


def test_inst_templates_supervise_one_eos_per_answer_though_pad_is_eos(shown):
    assert shown(INST, chat("a", "yes", "c", "4")) == "<s>[INST] a[/INST]« yes</s>»[INST] c[/INST]« 4</s>»"


def test_each_answer_sees_a_system_message_that_moves_to_the_last_turn(load):
    user, answer = chat("a", "yes")["messages"]
    tokenizer = tiny_tokenizer(INST)
    assert sorted(marked(load([chat(SYSTEM, user, answer, user, answer)], tokenizer), tokenizer), key=len) == [
        "<s>[INST] S\na[/INST]« yes</s>»",
        "<s>[INST] a[/INST] yes</s>[INST] S\na[/INST]« yes</s>»",
    ]


def test_no_token_joins_the_prompt_and_the_answer(load):
    tokenizer = tiny_tokenizer(PLAIN)
    messages = chat("a", "\nb", "c", "\nd")["messages"]
    examples = sorted(documents(load([{"messages": messages}], tokenizer)), key=lambda example: len(example[0]))
    for turn, (tokens, targets) in zip((1, 3), examples, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        assert tokens[: len(prompt)] == prompt
        assert max(targets[: len(prompt) - 1]) < 0
        assert tokenizer.decode([target for target in targets if target >= 0]) == messages[turn]["content"] + "<end>"


def test_a_header_token_that_swallows_the_answers_whitespace_is_no_target(load):
    tokenizer = tiny_tokenizer(each_turn("c", "'<bot>' + c + '<end>'", "<bot>"), greedy_header=True)
    assert marked(load([chat("a", "  b")], tokenizer), tokenizer) == ["a<bot>«b<end>»"]


@pytest.mark.parametrize(
    ("closing", "expected"),
    [(" </s>", "«b </s>»"), ("</answer><end>", "«b</answer><end>»"), ("<end></s>", "«b<end>»</s>")],
)
def test_targets_run_up_to_the_first_special_token_that_closes_the_answer(shown, closing, expected):
    template = each_turn("c", f"'<bot>' + c + '{closing}'", "<bot>")
    assert shown(template, chat("a", "b", "a", "b")) == f"a<bot>{expected}" * 2


@pytest.mark.parametrize(
    "assistant",
    ["'<end>'", "c + c + '<end>'", "c + '<end>' + c | length | string", "c | length | string + c + '<end>'"],
    ids=["dropped", "repeated", "changes what follows", "changes what precedes"],
)
def test_an_answer_that_cannot_be_located_stops_the_run(refusal, assistant):
    message = refusal([chat("a", "b")], tiny_tokenizer(each_turn("c", assistant)))
    assert message.startswith("data.jsonl, line 1: the answer in `messages[1]` cannot be located")


def test_tool_calls_that_the_template_ignores_are_refused(refusal):
    assert "ignores `tool_calls`" in refusal([chat("a", CALL)], tiny_tokenizer(PLAIN))


def test_a_second_call_that_the_template_ignores_is_refused(refusal):
    both = {**CALL, "tool_calls": [{"name": "f"}, {"name": "f"}]}
    assert "ignores `tool_calls`" in refusal([chat("a", both)], tiny_tokenizer(CHANNELS))


@pytest.mark.parametrize("role", ["system", "tool"])
def test_a_message_that_the_template_ignores_is_refused(refusal, role):
    template = PLAIN.replace("in messages", f"in messages if m.role != '{role}'")
    message = refusal([chat("a", {"role": role, "content": "Be brief."}, "b", "c")], tiny_tokenizer(template))
    assert f"ignores the {role} message in `messages[1]`" in message


def test_a_message_that_the_template_rewrites_is_not_taken_for_ignored(shown):
    assert shown(each_turn("c | upper", "'<bot>' + c + '<end>'", "<bot>"), chat("x", "y")) == "X<bot>«y<end>»"


def test_tools_that_the_template_ignores_are_refused(refusal):
    assert "ignores `tools`" in refusal([chat("a", "b", tools=[{"name": "f"}])], tiny_tokenizer(PLAIN))


@pytest.mark.parametrize("answer", [{"content": "b", "reasoning": "r"}, {"content": "<think>r</think>b"}])
def test_reasoning_that_the_template_never_writes_is_refused(refusal, answer):
    assert "drops the reasoning" in refusal([chat("a", {"role": "assistant", **answer})], tiny_tokenizer(STRING_CALLS))


@pytest.mark.parametrize(
    "answer",
    [
        *({"content": "b", name: "r"} for name in ("reasoning_content", "reasoning", "thinking")),
        {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "b"}]},
    ],
)
def test_reasoning_reaches_the_template_under_the_name_that_it_reads(shown, answer):
    record = chat("a", {"role": "assistant", **answer})
    assert shown(THINKING, record).endswith("«<think>r</think>b<end>»\n")
    assert shown(CHANNELS, record).endswith("assistant«:think r<end><turn>assistant:final b</s>»")


def test_calls_reach_a_template_that_wants_strings_and_no_content(shown):
    assert shown(STRING_CALLS, chat("a", CALL, RESULT, "b")) == "<turn>a<bot>«f{}</s>»(7)«b</s>»"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "roles must alternate"),
        ("{{ 1 + messages[0].content }}", "TypeError"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('no prompts') if add_generation_prompt }}" + PLAIN, "a part of the chat"),
    ],
)
def test_a_template_that_raises_gives_a_message_with_its_cause(refusal, template, cause):
    message = refusal([chat("a", "b")], tiny_tokenizer(template))
    assert message.startswith("data.jsonl, line 1:")
    assert cause in message


def test_a_chat_needs_a_template(refusal):
    assert "needs a chat template" in refusal([chat("a", "b")], tiny_tokenizer())


def test_a_chat_needs_a_tokenizer_that_reports_offsets(refusal, monkeypatch):
    tokenizer = tiny_tokenizer(PLAIN)
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    assert "tokenizer.json" in refusal([chat("a", "b")], tokenizer)


@pytest.mark.parametrize("form", ["%B %d, %Y", "%d %b %Y", "%A, %-d/%-m/%y %H:%M", "100%% %%d %F"])
def test_the_date_has_the_format_that_the_template_asks_for(shown, form):
    template, date = (
        f"\n  {{% set today = strftime_now('{form}') %}}{{{{ today + '|' }}}}" + PLAIN,
        datetime.date(2001, 2, 3),
    )
    assert shown(template, chat("a", "b"), template_date=date).startswith(f"\n{date.strftime(form)}|<s>")


def test_templates_print_the_given_date_and_otherwise_today(shown):
    template = "{{ strftime_now('%Y-%m-%d') }}" + PLAIN
    assert shown(template, chat("a", "b"), template_date=datetime.date(2001, 2, 3)).startswith("2001-02-03<s>")
    before = datetime.date.today()
    assert before <= datetime.date.fromisoformat(shown(template, chat("a", "b"))[:10]) <= datetime.date.today()
