"""t5-small on a translation corpus: training against `Seq2SeqTrainer`, and beam search against `generate`."""

import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT, Case, Options, Rows, Timing, time_calls
from benchmarks.trainers import (
    TRAINING_ARGUMENTS,
    baseline_sides,
    hide_torch,
    on_torch,
    split_batch,
    time_jaxrl,
    time_trainer,
)

MODEL, PREFIX = "google-t5/t5-small", "translate English to Romanian: "
SOURCE, TARGET, BUCKETS = 80, 112, [[32, 32], [48, 56], [64, 80]]
BATCH, SENTENCES, BEAMS = 16, 8, 4


def cases(options: Options) -> Iterator[Case]:
    corpus, name = ROOT / "configs/data/en-ro", "sample sentences (--data DIR gives DIR/ntrex_en_ro)"
    if options.data and (options.data / "ntrex_en_ro").is_dir():
        corpus, name = options.data / "ntrex_en_ro", "NTREX"
    rows = read_corpus(corpus, BATCH * options.samples)

    # A baseline may compile each bucket when it is first used, so a whole pass over the batches is the warm-up.
    steps = 2 * options.samples
    ours = partial(time_jaxrl, jaxrl_config(steps, BUCKETS), rows)
    peers = baseline_sides(options, ours)
    for at_once in (BATCH, 4):
        peer = partial(train_transformers, rows, steps, at_once, padding=False)
        peers += on_torch("transformers' `Seq2SeqTrainer`", peer, options, f"{at_once} at once")
    yield Case(
        "seq2seq-buckets",
        f"t5-small on {name}, {BATCH} pairs in length buckets against dynamic padding",
        ours,
        peers,
        warm_up=options.samples,
    )
    peer = partial(train_transformers, rows, options.steps, BATCH, padding="max_length")
    yield Case(
        "seq2seq-padded",
        f"t5-small on {name}, {BATCH} pairs padded to {SOURCE} and {TARGET} tokens",
        partial(time_jaxrl, jaxrl_config(options.steps, []), rows),
        on_torch("transformers' `Seq2SeqTrainer`", peer, options),
    )
    sources = [PREFIX + row["source"] for row in rows[:SENTENCES]]
    yield Case(
        "seq2seq-beams",
        f"t5-small on {name}, {SENTENCES} sentences with {BEAMS} beams",
        partial(search_jaxrl, sources, options.steps),
        on_torch("transformers' `generate`", partial(search_transformers, sources, options.steps), options),
    )


def read_corpus(folder: Path, count: int) -> Rows:
    sides = [(folder / f"train.{side}").read_text("utf-8-sig").strip().split("\n") for side in ("source", "target")]
    rows = [{"source": source, "target": target} for source, target in zip(*sides, strict=True)]
    return random.Random(0).choices(rows, k=count)


def jaxrl_config(steps: int, buckets: list[list[int]]) -> dict[str, Any]:
    return {
        "model": {"name": MODEL},
        "objective": {"name": "seq2seq"},
        "data": {"prefix": PREFIX, "max_source_length": SOURCE, "max_target_length": TARGET, "length_buckets": buckets},
        "train": {"steps": steps, "batch_size": BATCH},
    }


def train_transformers(rows: Rows, steps: int, at_once: int, padding: str | bool) -> Timing:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype="float32")
    tokenize = partial(tokenizer, padding=padding, truncation=True)

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        target = tokenize(text_target=row["target"], max_length=TARGET)
        labels = [id if is_real else -100 for id, is_real in zip(target.input_ids, target.attention_mask, strict=True)]
        return {**tokenize(PREFIX + row["source"], max_length=SOURCE), "labels": labels}

    with tempfile.TemporaryDirectory() as folder:
        settings = TRAINING_ARGUMENTS | split_batch(BATCH, at_once)
        arguments = transformers.Seq2SeqTrainingArguments(
            output_dir=folder, max_steps=steps, train_sampling_strategy="sequential", **settings
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
        return time_trainer(transformers.Seq2SeqTrainer(model, arguments, collator, list(map(encode, rows))))


def search_jaxrl(sources: list[str], repeats: int) -> Timing:
    hide_torch()
    import jax

    from jaxrl.data.seq2seq.padding import pad_tokens
    from jaxrl.devices.mesh import MeshConfig, make_mesh
    from jaxrl.hub.config import ModelConfig
    from jaxrl.hub.pretrained import Pretrained
    from jaxrl.hub.weights.loading import load_weights
    from jaxrl.inference.search.config import GenerationConfig, read_search
    from jaxrl.inference.search.search import run_search

    pretrained, mesh = Pretrained(ModelConfig(name=MODEL)), make_mesh(MeshConfig(), jax.devices())
    model = pretrained.model("cpu")
    params = load_weights(pretrained, model, model.abstract_params(mesh))
    search = read_search(pretrained.generation_settings, GenerationConfig(num_beams=BEAMS), model.spec, TARGET)
    ids, keys = pretrained.tokenizer(sources).input_ids, jax.random.split(jax.random.key(0), len(sources))
    program = model.jit(lambda *inputs: run_search(model, search, *inputs), mesh)
    padded = pad_tokens(ids, max(map(len, ids)))
    return time_calls(lambda _: jax.block_until_ready(program(params, padded, keys)), repeats)


def search_transformers(sources: list[str], repeats: int) -> Timing:
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype="float32")
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(sources, padding=True, return_tensors="pt")
    return time_calls(lambda _: model.generate(**batch, num_beams=BEAMS, max_new_tokens=TARGET), repeats)
