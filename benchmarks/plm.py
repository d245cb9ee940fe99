"""Permutation language modelling against transformers: its collator, and a training step of its XLNet."""

import random
import string
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Case, Options, Side, Timing, time_calls
from benchmarks.trainers import hide_torch, on_torch, time_jaxrl

COLLATED, BATCHES = (32, 512), 100
STREAMS, LENGTH, REUSE, MEMORY, TARGETS = 2, 256, 128, 192, 42
XLNET_BASE = {"vocab_size": 32000, "d_model": 768, "n_layer": 12, "n_head": 12, "d_inner": 3072, "dropout": 0.1}
SPECIAL = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
PIECES = [*SPECIAL, *(f"▁{letter}" for letter in string.ascii_lowercase), *string.ascii_lowercase]


def make_tokenizer() -> Any:
    from transformers import XLNetTokenizer

    return XLNetTokenizer(vocab=[(piece, -1.0) for piece in PIECES])


def random_ids(shape: tuple[int, int]) -> np.ndarray:
    return np.random.default_rng(0).integers(len(SPECIAL), len(PIECES), shape)


def collate_in_jaxrl(samples: int) -> Timing:
    hide_torch()
    import jax

    from jaxrl import permutation_batch

    ids, starts_word = random_ids(COLLATED), np.char.startswith(PIECES, "▁")

    @jax.jit
    def collate(seed: int, ids: np.ndarray, word_starts: np.ndarray) -> Any:
        return permutation_batch(jax.random.key(seed), ids, word_starts=word_starts, num_predict=85, reuse_len=256)

    return time_calls(lambda seed: jax.block_until_ready(collate(seed, ids, starts_word[ids])), samples, BATCHES)


def collate_in_transformers(samples: int, kind: str) -> Timing:
    import torch
    from transformers import DataCollatorForPermutationLanguageModeling

    collate = DataCollatorForPermutationLanguageModeling(make_tokenizer(), return_tensors=kind)
    rows = list(torch.tensor(random_ids(COLLATED)) if kind == "pt" else random_ids(COLLATED))
    return time_calls(lambda _: collate(rows), samples, BATCHES)


def train_in_jaxrl(steps: int) -> Timing:
    hide_torch()
    from transformers import XLNetConfig

    rng = random.Random(0)
    lines = [{"text": "".join(rng.choices(string.ascii_lowercase + " " * 9, k=40))} for _ in range(200)]
    with tempfile.TemporaryDirectory() as folder:
        make_tokenizer().save_pretrained(folder)
        XLNetConfig(**XLNET_BASE).save_pretrained(folder)
        config = {
            "model": {"name": folder, "from_scratch": True},
            "objective": {"name": "plm", "reuse_len": REUSE, "mem_len": MEMORY, "num_predict": TARGETS},
            "data": {"max_length": LENGTH},
            "train": {"steps": steps, "batch_size": STREAMS},
        }
        return time_jaxrl(config, lines)


def train_in_transformers(steps: int) -> Timing:
    """At its best: the batch is ready, and has a slot for each target. Its own collator makes one for each token."""
    import torch
    from transformers import XLNetConfig, XLNetLMHeadModel

    model = XLNetLMHeadModel(XLNetConfig(**XLNET_BASE, reuse_len=REUSE, mem_len=MEMORY, bi_data=True)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.0, fused=True)
    ids, positions = torch.tensor(random_ids((STREAMS, LENGTH))), torch.arange(TARGETS) * (LENGTH // TARGETS)
    mapping = torch.eye(LENGTH)[positions]
    batch = {
        "input_ids": ids,
        "token_type_ids": (torch.arange(LENGTH) > LENGTH * 3 // 4).long().repeat(STREAMS, 1),
        "perm_mask": (torch.ones(LENGTH, LENGTH).triu() * mapping.sum(0)).repeat(STREAMS, 1, 1),
        "target_mapping": mapping.repeat(STREAMS, 1, 1),
        "labels": ids[:, positions],
    }
    mems = [torch.randn(MEMORY, STREAMS, XLNET_BASE["d_model"])] * XLNET_BASE["n_layer"]

    def step(_: int) -> None:
        output = model(**batch, mems=mems, use_mems=True)
        mems[:] = output.mems
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return time_calls(step, steps)


def cases(options: Options) -> Iterator[Case]:
    steps = options.steps
    yield Case(
        "plm-collate",
        f"XLNet: collating {BATCHES} batches of {COLLATED[0]} x {COLLATED[1]} tokens",
        partial(collate_in_jaxrl, steps),
        [
            *on_torch("transformers on torch", partial(collate_in_transformers, steps, "pt"), options),
            Side("transformers on NumPy", partial(collate_in_transformers, steps, "np")),
        ],
    )
    yield Case(
        "plm",
        f"xlnet-base with dropout, {STREAMS} streams of {LENGTH} tokens with {MEMORY} in memory",
        partial(train_in_jaxrl, steps),
        on_torch("transformers", partial(train_in_transformers, steps), options),
    )
