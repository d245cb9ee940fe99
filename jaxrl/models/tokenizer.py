"""A model's tokenizer, and what its chat template does."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from jaxrl.errors import UserError
from jaxrl.models.files import Files
from jaxrl.models.folder import TEMPLATES, as_json, is_tokenizer_file

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANSWER = "<ANSWER>"
_CONFIG, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"


def load_tokenizer(files: Files, template_path: str | None, has_processor: bool) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(**files.for_transformers)
    except Exception as error:
        raise UserError(f"{files.key}: cannot load the tokenizer of {files.name}. Check its files.\n{error}") from error
    # Without its files, transformers makes a tokenizer that holds the special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{files.key}: {files.name} has no tokenizer. Add its tokenizer.json.")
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
    files: Files, tokenizer: "PreTrainedTokenizerBase", languages: Mapping[str, str]
) -> dict[str, bytes]:
    """The files that `tokenizer` came from, byte for byte, but for what it would not load the same without.

    transformers' own `save_pretrained` writes files that its older releases and other tools cannot read.
    """
    contents = {name: (files.folder / name).read_bytes() for name in files.names if is_tokenizer_file(name)}
    settings = files.read_json(_CONFIG) or {}
    # So that the tuned model knows the languages that it was tuned for.
    changes = dict(languages) if language_ids(tokenizer) else {}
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
    """transformers overrules the class that some models' files name, but knows those models by their ids alone."""
    from transformers import AutoTokenizer, TokenizersBackend

    if not files.repository or type(tokenizer) is not TokenizersBackend:
        return False
    return type(AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)) is not TokenizersBackend


def takes_parts(tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Whether the chat template reads a content that is a list of typed parts. Others print the list, or fail."""
    text = _exchange(tokenizer, in_parts=True)
    return _ANSWER in text and "'type'" not in text


def end_of_turn(tokenizer: "PreTrainedTokenizerBase") -> int | None:
    """The token with which the chat template closes an answer. A base model's EOS is often another."""
    _, found, closing = _exchange(tokenizer, takes_parts(tokenizer)).rpartition(_ANSWER)
    ids = tokenizer(closing, add_special_tokens=False)["input_ids"] if found else []
    markers = marker_ids(tokenizer)
    return next((id for id in ids if id in markers), None)


def marker_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The tokens that are not ordinary text, and so can end a turn."""
    return {id for id, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def template_markers(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """The markers that the chat template spells out or writes, and the EOS token."""
    text = f"{tokenizer.chat_template} {_exchange(tokenizer, takes_parts(tokenizer))} {tokenizer.eos_token}"
    tokens = tokenizer.added_tokens_decoder
    return {id for id in marker_ids(tokenizer) if tokens[id].content in text}


def _exchange(tokenizer: "PreTrainedTokenizerBase", in_parts: bool) -> str:
    turns: list[Any] = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        for role, text in [("user", "?"), ("assistant", _ANSWER)]
    ]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False)) if tokenizer.chat_template else ""
    except (jinja2.TemplateError, ValueError, TypeError):
        return ""


def language_ids(tokenizer: "PreTrainedTokenizerBase") -> dict[str, int]:
    """The tokens that name languages, for a tokenizer that has any."""
    return getattr(tokenizer, "lang_code_to_id", None) or {}
