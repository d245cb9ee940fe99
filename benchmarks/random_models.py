"""Models of a useful size with random weights, for families whose published ones are too large for a CPU."""

import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path

# A third of the layers of Qwen3.5-0.8B: 216M weights.
_QWEN3_5 = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8, "linear_num_value_heads": 16}
_QWEN3_5 |= {"num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 49152, "tie_word_embeddings": True}
# 255M weights, of which the tower and its mergers have half.
_VL_TEXT = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 12, "head_dim": 64}
_VL_TEXT |= {"num_attention_heads": 12, "num_key_value_heads": 4, "vocab_size": 49216}
_VL_TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}}
_VL_TOWER = {"hidden_size": 768, "intermediate_size": 3072, "depth": 12, "num_heads": 12, "out_hidden_size": 768}
_VL_TOWER |= {"deepstack_visual_indexes": [2, 5, 8]}
_VL_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_VL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for x in m.content %}{{ x.text if x.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def random_model(write: Callable[[Path, str], None], tokenizer: str) -> str:
    """The folder that `write` fills in the run's scratch space. That is another process, so no side imports torch."""
    folder = Path(tempfile.gettempdir(), write.__name__)
    if not folder.exists():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write, (folder, tokenizer))
    return str(folder)


def qwen3_5(folder: Path, tokenizer_name: str) -> None:
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_QWEN3_5)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(folder)


def qwen3_vl(folder: Path, tokenizer_name: str) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name, chat_template=_VL_TEMPLATE)
    tokenizer.add_tokens(list(_VL_TOKENS.values()), special_tokens=True)
    tokenizer.chat_template = _VL_TEMPLATE
    tokenizer.save_pretrained(folder)
    bounds = {"shortest_edge": 2**16, "longest_edge": 2**24}
    transformers.Qwen2VLImageProcessorPil(patch_size=16, size=bounds).save_pretrained(folder)
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _VL_TOKENS.items()}
    transformers.set_seed(0)
    config = transformers.Qwen3VLConfig(text_config=_VL_TEXT, vision_config=_VL_TOWER, tie_word_embeddings=True, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
