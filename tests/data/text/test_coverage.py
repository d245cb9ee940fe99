"""Whatever a template does, a record's text is read by the model, reported, or the cause of a refusal."""

import pytest

from jaxrl import UserError
from tests.data.chats import (
    PLAIN,
    SYSTEM,
    TOOL_USE,
    TOOL_USE_TEXT,
    WITH_TOOLS,
    call,
    calling,
    result,
    schema,
    trained_as,
)
from tests.tiny import assistant, user

DROPS_REASONING = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_REASONING = DROPS_REASONING.replace("assistant:{% endif", "assistant:<think>{{ '\\n' }}{% endif")
CLOSES_REASONING = DROPS_REASONING.replace(":{{", ":{% if m.role == 'assistant' %}</think>{% endif %}{{").replace(
    "assistant:{% endif", "assistant:</think>{% endif"
)
REASONED = "<think>\nOdd, so no.\n</think>\n\nNo"
KEPT = "the chat template would drop an answer's reasoning, which is kept between <think> tags"


def only(*roles):
    return WITH_TOOLS.replace("in messages", f"in messages if m.role in {roles}")


@pytest.mark.parametrize("answer", [assistant(REASONED), assistant("No") | {"reasoning_content": "Odd, so no."}])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (DROPS_REASONING, f"«{REASONED}</s>»"),
        (OPENS_REASONING, "<think>\n«Odd, so no.\n</think>\n\nNo</s>»"),
        (CLOSES_REASONING, f"«{REASONED}</s>»"),
    ],
)
def test_a_targets_reasoning_is_scored_after_the_prompt_that_sampling_uses(template, expected, answer):
    turn = f"<turn>user:Q</s><turn>assistant:{expected}"
    text, findings = trained_as({"messages": [user("Q"), answer] * 2}, template)
    assert text == turn * 2
    assert KEPT in findings
    text, _ = trained_as({"prompt": [user("Q")], "completion": [answer]}, template)
    # To the tiny tokenizer `<think>` and `</think>` start with the same token, which the prompt then keeps.
    assert text.replace("<«", "«<") == turn


def test_both_answers_of_a_pair_keep_their_reasoning():
    row = {"prompt": [user("Q")], "chosen": [assistant(REASONED)], "rejected": [assistant("<think>5</think>5")]}
    text, findings = trained_as(row, OPENS_REASONING, "dpo")
    assert text == "<turn>user:Q</s><turn>assistant:<think>\n«Odd, so no.\n</think>\n\nNo</s>5</think>5</s>»"
    assert findings == [KEPT]


def test_reasoning_goes_into_the_templates_own_place_for_it_if_it_has_one():
    template = WITH_TOOLS.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] }}")
    assert trained_as({"messages": [user("Q"), assistant(REASONED)]}, template)[0].endswith("«(Odd, so no.)No</s>»")


@pytest.mark.parametrize("loss", ["m.content.split('|')[-1]", "m.content[:4]", "m.content | replace('first', '')"])
def test_an_answer_is_whole_under_a_template_that_loses_text_in_its_own_way(loss):
    text, findings = trained_as({"messages": [user("Q"), assistant("first|second")]}, PLAIN.replace("m.content", loss))
    assert text == "<turn>user:Q</s><turn>assistant:«first|second</s>»"
    assert findings == ["the chat template would drop some of an answer's text, which is kept"]


def test_text_that_a_template_only_escapes_is_not_reported():
    row = {"messages": [user('a "b"\né'), assistant("c\\d\té")]}
    for escape in ("tojson", "tojson(ensure_ascii=true)"):
        assert trained_as(row, PLAIN.replace("m.content", f"m.content | {escape}"))[1] == []


@pytest.mark.parametrize(("template", "role"), [(only("system", "user", "assistant"), "system"), (PLAIN, "system")])
def test_a_developer_is_the_system_unless_the_template_knows_the_role(template, role):
    row = {"messages": [SYSTEM | {"role": "developer"}, user("Q"), assistant("A")]}
    assert trained_as(row, template)[0].startswith(f"<turn>{role}:Be brief.")
    assert trained_as(row, only("developer", "user", "assistant"))[0].startswith("<turn>developer:Be brief.")


@pytest.mark.parametrize("system", ["Be brief.", "Q"])
def test_a_system_message_that_the_template_drops_is_reported(system):
    row = {"messages": [SYSTEM | {"content": system}, user("Q"), assistant("A")]}
    findings = trained_as(row, only("user", "assistant"))[1]
    assert findings == ["the chat template leaves out text of the system's that is not scored"]


@pytest.mark.parametrize("second", ["Now be kind.", "Q"])
def test_a_later_system_message_that_the_template_drops_is_reported(second):
    template = PLAIN.replace(
        "in messages", "in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
    )
    row = {"messages": [SYSTEM, user("Q"), assistant("A"), SYSTEM | {"content": second}, user("R"), assistant("B")]}
    assert trained_as(row, template)[1] == ["the chat template leaves out text of the system's that is not scored"]


def test_words_that_stand_far_apart_do_not_pass_for_a_text_that_was_cut():
    row = {"messages": [user("one, and after that long while, two"), user("one two"), assistant("A")]}
    template = PLAIN.replace("m.content", "m.content.replace('one two', 'one')")
    assert trained_as(row, template)[1] == ["the chat template leaves out text of the user's that is not scored"]


@pytest.mark.parametrize("value", [0.25, True])
def test_an_argument_that_the_template_drops_is_refused(value):
    template = WITH_TOOLS.replace(
        "c.function.arguments | tojson", "c.function.arguments.values() | select('string') | join"
    )
    with pytest.raises(UserError, match="leaves out its tool_calls"):
        trained_as({"messages": [user("Q"), calling(call(item="fig", ripe=value))]}, template)


def test_results_out_of_order_are_reported_unless_the_template_names_their_calls():
    calls = calling(call(item="fig") | {"id": "a"}, call(item="nut") | {"id": "b"})
    results = [result("12") | {"tool_call_id": "b"}, result("7") | {"tool_call_id": "a"}]
    row = {"messages": [user("Q"), calls, *results, assistant("A")]}
    assert trained_as(row)[1] == ["tools' results are not in their calls' order, by which the model ties them"]
    assert trained_as(row, WITH_TOOLS.replace("{{ m.role }}", "{{ m.role }}{{ m.tool_call_id }}"))[1] == []


def test_think_tags_are_reported_if_the_model_writes_its_reasoning_in_another_way():
    row = {"messages": [user("Q"), assistant(REASONED)]}
    assert trained_as(row, PLAIN)[1] == []
    assert "give that as reasoning_content" in trained_as(row, WITH_TOOLS)[1][0]


def test_marks_around_a_users_text_are_reported():
    template = PLAIN.replace("{{ m.content }}</s>", "{% generation %}{{ m.content }}</s>{% endgeneration %}")
    assert "have the user's text scored too" in trained_as({"messages": [user("Q"), assistant("A")]}, template)[1][0]


@pytest.mark.parametrize("spelling", ["c.function.arguments", "'' + c.function.arguments"])
def test_arguments_are_json_text_for_a_template_that_wants_that(spelling):
    template = WITH_TOOLS.replace("c.function.arguments | tojson", spelling)
    assert trained_as({"messages": TOOL_USE}, template) == (TOOL_USE_TEXT, [])


def test_a_template_that_wants_a_null_beside_calls_gets_one_and_the_lost_text_is_reported():
    template = WITH_TOOLS.replace(
        "{{ m.content }}{% if 'tool_calls' in m %}", "{{ m.content or '' }}{% if m.content is none %}"
    )
    messages = [TOOL_USE[0], calling(call(item="fig"), content="Wait."), *TOOL_USE[2:]]
    lost = "the chat template leaves out the text beside a tool call, so it is not scored"
    assert trained_as({"messages": messages}, template) == (TOOL_USE_TEXT, [lost])


def test_a_template_that_counts_spoken_turns_takes_a_round_of_tool_use():
    counting = (
        "{% for m in messages if m.role != 'tool' and 'tool_calls' not in m %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
    )
    assert trained_as({"messages": TOOL_USE}, counting + WITH_TOOLS) == (TOOL_USE_TEXT, [])


def test_a_template_that_ends_an_answer_with_the_next_header_has_that_scored():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    text, _ = trained_as({"messages": [user("Q"), assistant("A")] * 2}, template)
    assert text == "<user>Q<assistant>«A<user>»Q<assistant>«A<user>»"


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (PLAIN, {}, "leaves out its tool_calls"),
        (WITH_TOOLS.replace("in m.tool_calls", "in m.tool_calls[:1]"), {}, "leaves out its tool_calls, or some"),
        (only("user", "assistant"), {}, "leaves out its tools' results"),
        (WITH_TOOLS.replace("if tools", "if false"), {"tools": [schema("stock")]}, "leaves out its tools\\."),
        (WITH_TOOLS.replace("tools | tojson", "tools[0] | tojson"), {"tools": [schema("a"), schema("b_2")]}, "or some"),
        ("\n{% for m in messages %}", {}, r"not valid Jinja, at its line 2 \(Unexpected end"),
        ("\n\n{{ 1 // (messages | length - 1) }}", {}, r"fails at its line 3 \(ZeroDivisionError"),
        ("{{ messages[0].meta.id }}", {}, "UndefinedError: .*no attribute 'meta'"),
        ("{{ raise_exception('No users') }}", {}, r"refuses these messages \(No users\). Their roles are user\."),
    ],
)
def test_a_refusal_names_its_true_cause(template, row, message):
    messages = [user("Q"), calling(call(item="fig"), call(item="nut")), TOOL_USE[2] | {"content": "Q"}, assistant("A")]
    with pytest.raises(UserError, match=f"row 0: the chat template.*{message}"):
        trained_as({"messages": messages} | row, template)


def test_grpo_refuses_tools_that_the_template_drops():
    row = {"prompt": [user("Q")], "answer": "A", "tools": [schema("stock")]}
    assert "stock" in trained_as(row, WITH_TOOLS, "grpo")[0]
    with pytest.raises(UserError, match="leaves out its tools"):
        trained_as(row, PLAIN, "grpo")


SWITCHED = "{{ enable_thinking | tojson }} {{ budget + 1 }}" + PLAIN


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "false 9"), ({"chat_template_kwargs": {"budget": 0}}, "false 1"), ({"enable_thinking": True}, "true 9")],
)
def test_a_runs_template_options_reach_every_record_that_has_none_of_its_own(own, expected):
    row = {"messages": [user("Q"), assistant("A")]} | own
    text, findings = trained_as(row, SWITCHED, chat_template_kwargs={"enable_thinking": False, "budget": "8"})
    assert (text.partition("<")[0], findings) == (expected, [])


@pytest.mark.parametrize(
    ("template", "key", "message"),
    [(PLAIN, "thinking", "does not read thinking"), (PLAIN, "messages", "set by jaxrl"), (None, "a", "no effect")],
)
def test_a_template_option_that_nothing_reads_is_refused(template, key, message):
    with pytest.raises(UserError, match=f"chat_template_kwargs.*{message}"):
        trained_as({"text": "a"}, template, chat_template_kwargs={key: True})
