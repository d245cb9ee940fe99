"""A model's tokenizer, and what its chat template does."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import jinja2
from etils import epath

from jaxrl.errors import UserError
from jaxrl.models.files import Files
from jaxrl.storage import copy_files, writing

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ANSWER = "<ANSWER>"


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


def save_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: epath.Path) -> None:
    with TemporaryDirectory() as scratch:
        with writing(Path(scratch)):
            tokenizer.save_pretrained(scratch)
        copy_files(epath.Path(scratch), folder)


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


def _exchange(tokenizer: "PreTrainedTokenizerBase", in_parts: bool) -> str:
    turns: list[Any] = [
        {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
        for role, text in [("user", "?"), ("assistant", _ANSWER)]
    ]
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False)) if tokenizer.chat_template else ""
    except (jinja2.TemplateError, ValueError, TypeError):
        return ""
