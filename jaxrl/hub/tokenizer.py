"""A model's tokenizer, and what its chat template does."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.errors import UserError
from jaxrl.hub.files import Files
from jaxrl.hub.folder import TEMPLATES, as_json, is_tokenizer_file, is_vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANSWER, _THOUGHT = "<ANSWER>", "<THOUGHT>"
_QUESTION, _ANSWERING = {"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": _ANSWER}}, "id": "abcde1234"}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "!", "name": "f", "tool_call_id": _CALL["id"]}
_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def load_tokenizer(files: Files, template_path: str | None, has_processor: bool) -> "PreTrainedTokenizerBase":
    """Loads the tokenizer, with the chat template at `template_path`, or else the processor's, or else its own."""
    from transformers import AutoTokenizer

    missing = UserError(f"{files.key}: {files.name} has no tokenizer. Add its tokenizer.json.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(**files.for_transformers)
    except Exception as error:
        if not any(map(is_vocabulary, files.names)):
            raise missing from error
        raise UserError(f"{files.key}: cannot load the tokenizer of {files.name}. Check its files.\n{error}") from error
    # Without a vocabulary, some families get a tokenizer of their added tokens and at most the mark for a space.
    if len(tokenizer) <= len({*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}) + 1:
        raise missing
    if has_processor:
        # The processor's template comes first, and older folders keep it in files of their own.
        older = files.read_json("chat_template.json") or files.read_json("processor_config.json") or {}
        tokenizer.chat_template = older.get("chat_template") or tokenizer.chat_template
    if template_path:
        try:
            tokenizer.chat_template = Path(template_path).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"model.chat_template_path: cannot read {template_path} as UTF-8 text: {error}") from error
    return tokenizer


def tokenizer_files(
    files: Files, tokenizer: "PreTrainedTokenizerBase", languages: Mapping[str, str], needs_pad: bool = False
) -> dict[str, bytes]:
    """The files that `tokenizer` came from, byte for byte, but for what it would not load the same without.

    transformers' own `save_pretrained` writes files that its older releases and other tools cannot read.
    """
    contents = {name: (files.folder / name).read_bytes() for name in files.names if is_tokenizer_file(name)}
    settings = files.read_json(_CONFIG) or {}
    # So that the tuned model knows the languages that it was tuned for.
    changes = dict(languages) if language_ids(tokenizer) else {}
    if needs_pad and tokenizer.pad_token is None and tokenizer.eos_token:
        changes["pad_token"] = tokenizer.eos_token
    template = tokenizer.chat_template
    stored = (files.folder / _TEMPLATE).read_text("utf-8") if _TEMPLATE in contents else settings.get("chat_template")
    if isinstance(template, str) and template != stored:
        contents = {name: data for name, data in contents.items() if not name.startswith(TEMPLATES)}
        contents[_TEMPLATE] = template.encode()
        if "chat_template" in settings:
            changes["chat_template"] = template
    if _was_chosen_by_hub_id(files, tokenizer):
        changes["tokenizer_class"] = "PreTrainedTokenizerFast"
    if changes:
        contents[_CONFIG] = as_json(settings | changes)
    return contents


def _was_chosen_by_hub_id(files: Files, tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether transformers chose the tokenizer's class by the model's hub id, which an export will not have."""
    from transformers import AutoTokenizer, TokenizersBackend

    if not files.repository or type(tokenizer) is not TokenizersBackend:
        return False
    return type(AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)) is not TokenizersBackend


def takes_parts(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the chat template reads a content that is a list of typed parts. Others print the list, or fail."""
    text = _render(tokenizer, [_QUESTION, _ANSWERING], in_parts=True)
    return _ANSWER in text and "'type'" not in text


def turn_end_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The tokens with which the chat template ends an answer or a tool call. A base model's EOS is often another."""
    markers = marker_ids(tokenizer)
    in_parts = takes_parts(tokenizer)

    def markers_after(text: str, *turns: dict[str, Any]) -> list[int]:
        _, found, rest = _render(tokenizer, [_QUESTION, *turns], in_parts).rpartition(text)
        ids = tokenizer(rest, add_special_tokens=False)["input_ids"] if found else []
        return [id for id in ids if id in markers]

    answer_end, call_end = markers_after(_ANSWER, _ANSWERING), markers_after(_ANSWER, _CALLING)
    if not answer_end:
        # GLM closes no turn, and stops at the next one's header.
        after_call = markers_after(_ANSWER, _CALLING, _RESULT)[len(call_end) :] if call_end else []
        return {*markers_after(_ANSWER, _ANSWERING, _QUESTION)[:1], *after_call[:1]}
    # A token that also closes the reasoning would stop the model before its answer.
    after_reasoning = markers_after(_THOUGHT, _ANSWERING | dict.fromkeys(["reasoning_content", "thinking"], _THOUGHT))
    inside = after_reasoning[: -len(answer_end)]
    stop = next((id for id in answer_end if id not in inside), answer_end[-1])
    if stop not in call_end:
        return {stop, *call_end[-1:]}
    # Olmo ends only a conversation's last turn with EOS, and a call that gets a result with another token.
    answered_end = markers_after(_ANSWER, _CALLING, _RESULT)[call_end.index(stop) :][:1]
    return {stop, *(id for id in answered_end if id not in inside)}


def marker_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The tokens that are not ordinary text, and so can end a turn."""
    return {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def template_markers(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The markers that the chat template spells out or writes, and the EOS token."""
    exchange = _render(tokenizer, [_QUESTION, _ANSWERING], takes_parts(tokenizer))
    text = f"{tokenizer.chat_template} {exchange} {tokenizer.eos_token}"
    tokens = tokenizer.added_tokens_decoder
    return {id for id in marker_ids(tokenizer) if tokens[id].content in text}


def _render(tokenizer: "PreTrainedTokenizerBase", turns: list[Any], in_parts: bool) -> str:
    if in_parts:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False)) if tokenizer.chat_template else ""
    except Exception:
        # A template is a program, and may fail in any way on turns that it was not written for.
        return ""


def language_ids(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """The tokens that name languages, for a tokenizer that has any."""
    return getattr(tokenizer, "lang_code_to_id", None) or {}
