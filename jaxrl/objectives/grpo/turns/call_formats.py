"""The ways in which model families write tool calls, as response templates for transformers' `parse_response`."""

import re
from collections.abc import Iterable
from typing import Any

from jaxrl.inference.replies import ResponseTemplate

# Of a prompt, only a `<think>` that it leaves open belongs to the answer.
_ANSWER_START = r"(?=<think>\s*\Z)|\Z(?<!<think>\s*)"
_WHOLE = {"type": "function", "function": "{content}"}
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
# A model may repeat one character to its limit, so no pattern tries again from within a run of spaces or letters.
_SPACES = r"(?:\s++(*SKIP))?"
_PARAMETER = r"<parameter=(?P<key>[^<>\n]++)>(?P<value>.*?)(?:</parameter>|\Z(*SKIP)(*FAIL))"
_KEYWORD = r'\b(?P<key>\w++)=(?P<value>(?:"(?:\\.|[^"\\])*+(?:"|\\?\Z)|[^"])*?)(?=,\s*+\w++=|\Z)'


def response_templates(stop_tokens: Iterable[str]) -> dict[str, ResponseTemplate]:
    """The known formats by their names, for a model whose turns end with one of `stop_tokens`."""
    stop = f"(?:{'|'.join(map(re.escape, stop_tokens))})"
    json = {"content": "json", "repeats": True}
    json_list = {"content": "json", "close_pattern": stop, "transform_each": True, "transform": _LISTED}
    calls: dict[str, dict[str, Any]] = {
        # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
        "Hermes": json | {"open_pattern": r"\n?<tool_call>", "close_pattern": r"</tool_call>\s*", "transform": _WHOLE},
        # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
        "Qwen3-Coder": {
            "open_pattern": _SPACES + r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</tool_call>\s*",
            "content": "xml-inline",
            "content_args": {"tag_pattern": _PARAMETER, "value_parser": {"name": "text"}},
            "repeats": True,
            "transform": _NAMED,
        },
        # {"name": "f", "parameters": {"x": 1}}
        "Llama 3": json
        | {
            "open_pattern": r'(?:<\|python_tag\|>)?\{(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*'
            r'"parameters":',
            "close_pattern": r"\}\s*" + stop,
            "transform": _NAMED,
        },
        # [TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcde1234"}]
        "Mistral": json_list | {"open": "[TOOL_CALLS]"},
        # [TOOL_CALLS]f[ARGS]{"x": 1}
        "Mistral 3": json
        | {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": rf"(?=\[TOOL_CALLS\])|{stop}",
            "transform": _NAMED,
        },
        # <|tool_call|>[{"name": "f", "arguments": {"x": 1}}]
        "Granite 3": json_list | {"open": ["<|tool_call|>", "<tool_call>"]},
        # <function_calls>f(x=1)</function_calls>, with a line for each call
        "Olmo 3": {
            "open_pattern": r"(?:<function_calls>\s*|(?<=\))\n(?<=<function_calls>.*)(?<!</function_calls>.*))"
            r"(?P<name>[\w.]+)\(",
            "close_pattern": r"\)(?:\s*</function_calls>|(?=\n[\w.]+\())",
            "content": "xml-inline",
            "content_args": {"tag_pattern": _KEYWORD, "value_parser": {"name": "json"}},
            "repeats": True,
            "transform": _NAMED,
        },
    }
    others = {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
        "content": {"close_pattern": stop, "content_args": {"strip": False}},
    }
    frame = {"defaults": {"role": "assistant"}, "start_anchor_pattern": _ANSWER_START}
    return {name: frame | {"fields": others | {"tool_calls": field}} for name, field in calls.items()}
