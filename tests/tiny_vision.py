"""Tiny vision-language models with their processors, and images for them, made without torch or a network."""

import base64
import io
import json

import numpy as np
import safetensors.numpy
from PIL import Image
from transformers import AutoTokenizer

from jaxrl.models.vision.model import VisionLanguageModel
from tests import tiny
from tests.models.families import settings_of as text_settings_of
from tests.models.families import write_random_weights

IMAGE = len(tiny.VOCABULARY)
MARKERS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
MARKERS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{{ '\\n' }}{% endif %}"
)
TEXT = {key: value for key, value in tiny.SETTINGS.items() if key != "architectures"} | {
    "vocab_size": 288,
    "pad_token_id": 0,
}
TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
GRIDS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]


def settings_of(family, tower="clip", tile=16, patch=4):
    """The contents of `config.json`, `preprocessor_config.json` and `processor_config.json`."""
    vision = TOWER | {"image_size": tile, "patch_size": patch}
    if family == "idefics3":
        model = {"model_type": family, "vision_config": vision, "image_token_id": IMAGE, "scale_factor": 2}
        images = {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": tile}}
        images |= {"size": {"longest_edge": 3 * tile}}
        processor = {"processor_class": "Idefics3Processor", "image_seq_len": (tile // patch // 2) ** 2}
        return model | {"text_config": TEXT, "pad_token_id": 0}, images, processor
    strategy = {"vision_feature_select_strategy": "default" if tower == "clip" else "full"}
    model = {"model_type": family, "vision_config": vision | {"model_type": f"{tower}_vision_model"}} | strategy
    images = {"size": {"shortest_edge": tile}, "crop_size": {"height": tile, "width": tile}}
    processor = {"patch_size": patch, "num_additional_image_tokens": int(tower == "clip")} | strategy
    name = "Llava" if family == "llava" else "LlavaNext"
    grids = {"image_grid_pinpoints": (np.array(GRIDS) * tile // 16).tolist()} if family == "llava_next" else {}
    images |= {"image_processor_type": "CLIPImageProcessor" if family == "llava" else "LlavaNextImageProcessor"}
    model |= {"text_config": TEXT | {"max_position_embeddings": 4096}, "image_token_index": IMAGE}
    return model | grids, images | grids, processor | {"processor_class": f"{name}Processor"}


_TWO_TYPES = ["sliding_attention", "full_attention"]
_OPEN, _CLOSE, _VIDEO = IMAGE + 1, IMAGE + 2, IMAGE + 3
_QWEN = {
    "image_token_id": IMAGE,
    "vision_start_token_id": _OPEN,
    "vision_end_token_id": _CLOSE,
    "video_token_id": _VIDEO,
}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 24,
    "patch_size": 4,
    "out_hidden_size": 32,
}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}
_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 128, "max_pixels": 2600}


def _text(family, model_type, sections=None, **changes):
    settings = text_settings_of(family, vocab_size=288, pad_token_id=0, **changes) | {"model_type": model_type}
    if sections:
        settings["rope_scaling"] = {"rope_type": "default", "mrope_section": sections}
    return {key: value for key, value in settings.items() if key not in ("architectures", "norm_topk_prob")}


def _qwen(model_type, text, tower, processor="Qwen3VLProcessor"):
    model = _QWEN | {"model_type": model_type, "text_config": text, "vision_config": tower}
    return model, _QWEN_IMAGES, {"processor_class": processor}


NEWER_FAMILIES = {
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        _text("qwen2", "qwen2_5_vl_text", [2, 1, 1], use_sliding_window=False),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl", _text("qwen3", "qwen3_vl_text", [4, 2, 2], num_hidden_layers=3, sliding_window=None), _QWEN3_TOWER
    ),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe", _text("qwen3_moe", "qwen3_vl_moe_text", [4, 2, 2], num_hidden_layers=3), _QWEN3_TOWER
    ),
    "qwen3_5": _qwen(
        "qwen3_5",
        _text("qwen3_5_text", "qwen3_5_text", [1, 1, 1], num_hidden_layers=3, head_dim=24),
        _QWEN_TOWER | {"num_position_embeddings": 25},
    ),
    "gemma3": (
        {
            "model_type": "gemma3",
            "text_config": _text("gemma3_text", "gemma3_text"),
            "vision_config": TOWER | {"image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
            "image_token_index": IMAGE,
            "boi_token_index": _OPEN,
            "eoi_token_index": _CLOSE,
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 9},
    ),
    "gemma4": (
        {
            "model_type": "gemma4",
            "text_config": _text("gemma4_text", "gemma4_text", vocab_size_per_layer_input=288)
            | {"use_bidirectional_attention": "vision", "num_hidden_layers": 4, "layer_types": _TWO_TYPES * 2},
            "vision_config": {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
            | {"num_attention_heads": 2, "num_key_value_heads": 1, "patch_size": 2, "position_embedding_size": 600}
            | {"use_clipped_linears": True, "standardize": True},
            "image_token_id": IMAGE,
            "boi_token_id": _OPEN,
            "eoi_token_id": _CLOSE,
            "video_token_id": _VIDEO,
            "audio_token_id": _VIDEO + 1,
        },
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 140},
        {"processor_class": "Gemma4Processor"},
    ),
}


def write_newer_description(folder, family):
    """As `write_description`, with the special tokens and the template by which that family's processor goes."""
    texts = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>", "<|audio|>", "<|boa|>", "<|eoa|>"]
    roles = ["image_token", "boi_token", "eoi_token", "video_token", "audio_token", "boa_token", "eoa_token"]
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_tokenizer(folder, template=None, post="$A", pad="<pad>"))
    tokenizer.add_tokens(texts, special_tokens=True)
    written = {"gemma3": texts[1], "gemma4": texts[0]}.get(family, texts[1] + texts[0] + texts[2])
    tokenizer.chat_template = TEMPLATE.replace("<image>", written)
    tokenizer.save_pretrained(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | dict(zip(roles, texts, strict=True))
    names = "config.json", "preprocessor_config.json", "processor_config.json", "tokenizer_config.json"
    for name, contents in zip(names, [*NEWER_FAMILIES[family], settings], strict=True):
        (folder / name).write_text(json.dumps(contents))
    return folder


def write_newer_model(folder, family):
    write_newer_description(folder, family)
    return write_random_weights(folder, VisionLanguageModel(VisionLanguageModel.read_spec(NEWER_FAMILIES[family][0])))


def write_description(folder, family, **options):
    tokenizer = AutoTokenizer.from_pretrained(tiny.write_tokenizer(folder, template=None, pad="<pad>"))
    tokenizer.add_tokens(["<image>", *MARKERS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    names = "config.json", "preprocessor_config.json", "processor_config.json", "chat_template.json"
    for name, contents in zip(names, [*settings_of(family, **options), {"chat_template": TEMPLATE}], strict=True):
        (folder / name).write_text(json.dumps(contents))
    return folder


def write_model(folder, family, tile=16, patch=4):
    """Weights under the names that the models on the hub have. LLaVA's tower is CLIP."""
    write_description(folder, family, tile=tile, patch=patch)
    is_llava, width, mlp = family != "idefics3", TOWER["hidden_size"], TOWER["intermediate_size"]
    layers = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layers |= {"mlp.fc1": (mlp, width), "mlp.fc2": (width, mlp), "layer_norm1": (width,), "layer_norm2": (width,)}
    biased = {f"encoder.layers.{n}.{name}": shape for n in range(2) for name, shape in layers.items()}
    biased |= {"post_layernorm": (width,)} | ({"pre_layrnorm": (width,)} if is_llava else {})
    tower = {f"{name}.weight": shape for name, shape in biased.items()}
    tower |= {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    tower["embeddings.patch_embedding.weight"] = width, 3, patch, patch
    tower["embeddings.position_embedding.weight"] = (tile // patch) ** 2 + is_llava, width
    tower["embeddings.class_embedding" if is_llava else "embeddings.patch_embedding.bias"] = (width,)
    if is_llava:
        shapes = {f"vision_tower.vision_model.{name}": shape for name, shape in tower.items()}
        for name, inputs in [("linear_1", width), ("linear_2", 32)]:
            shapes |= {
                f"multi_modal_projector.{name}.weight": (32, inputs),
                f"multi_modal_projector.{name}.bias": (32,),
            }
        shapes |= {"image_newline": (32,)} if family == "llava_next" else {}
        text = {f"language_model.{name}": x for name, x in tiny.random_weights(TEXT).items()}
    else:
        shapes = {f"model.vision_model.{name}": shape for name, shape in tower.items()}
        shapes["model.connector.modality_projection.proj.weight"] = 32, 4 * width
        text = {name.replace("model.", "model.text_model."): x for name, x in tiny.random_weights(TEXT).items()}
    rng = np.random.RandomState(1)
    weights = {name: np.float32(rng.normal("norm" in name and "weight" in name, 0.2, x)) for name, x in shapes.items()}
    safetensors.numpy.save_file(weights | text, folder / "model.safetensors", {"format": "pt"})
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8))


def data_url(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def asking_about(url):
    """A user's content as OpenAI has it."""
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what?"}]


def pair(images, question="what?", chosen="yes", rejected="no!"):
    return {
        "images": images,
        "prompt": [tiny.user(question)],
        "chosen": [tiny.assistant(chosen)],
        "rejected": [tiny.assistant(rejected)],
    }


def mixed_pairs():
    """No image, one, and several, of many shapes."""
    sizes = [[(40, 28)], [], [(9, 60), (16, 16)], [(70, 11)], [(30, 30)]]
    return [pair([noise(*size, seed=n) for size in row], "q" * (n + 1)) for n, row in enumerate(sizes)]
