import numpy as np
import pytest

from jaxrl import UserError
from jaxrl.data.seq2seq.collator import Seq2SeqCollator
from tests import tiny_seq2seq as tiny

ROW = {"source": "a b", "target": "c"}


def collate(family, rows, **options):
    batch = Seq2SeqCollator(tiny.tokenizer(family), **tiny.languages(family) | options)(rows)
    return {key: value.tolist() for key, value in batch.items()}


@pytest.mark.parametrize("family", ["t5", "bart", "mbart25", "mbart50"])
def test_the_tokens_are_the_tokenizer_s_own_with_padding_and_truncation(family):
    rows, tokenizer = tiny.pairs(9), tiny.tokenizer(family, **tiny.languages(family))
    batch = collate(family, rows, max_source_length=8, max_target_length=6, prefix="h h ")
    fitted = {"padding": "max_length", "truncation": True}
    sources = tokenizer(["h h " + row["source"] for row in rows], max_length=8, **fitted)
    targets = tokenizer(text_target=[row["target"] for row in rows], max_length=6, **fitted)
    assert batch["input_ids"] == sources.input_ids
    assert batch["attention_mask"] == sources.attention_mask
    assert batch["labels"] == np.where(targets.attention_mask, targets.input_ids, -100).tolist()


@pytest.mark.parametrize(
    ("family", "labels", "inputs"),
    [
        ("t5", "▁c </s>", "<pad> ▁c"),
        ("bart", "<s> c </s>", "</s> <s> c"),
        ("mbart25", "▁c </s> ro_RO", "ro_RO ▁c </s>"),
        ("mbart50", "ro_RO ▁c </s>", "</s> ro_RO ▁c"),
    ],
)
def test_each_family_keeps_its_own_layout(family, labels, inputs):
    batch, spell = collate(family, [ROW], padding="longest"), tiny.tokenizer(family).convert_ids_to_tokens
    assert spell(batch["labels"][0]) == labels.split()
    assert spell(batch["decoder_input_ids"][0]) == inputs.split()


@pytest.mark.parametrize("family", ["t5", "bart", "mbart25", "mbart50"])
def test_tokenised_rows_give_the_same_batch_even_if_padded_or_too_long(family):
    rows, tokenizer = tiny.pairs(9), tiny.tokenizer(family, **tiny.languages(family))
    tokenised = [dict(tokenizer(x["source"], padding="max_length", max_length=20)) for x in rows]
    for row, text in zip(tokenised, rows, strict=True):
        row["labels"] = np.array([*tokenizer(text_target=text["target"]).input_ids, -100])
    limits = {"max_source_length": 8, "max_target_length": 6}
    assert collate(family, tokenised, **limits) == collate(family, rows, **limits)


def test_columns_and_translation_dicts_are_read_alike():
    expected = collate("mbart25", [ROW])
    assert collate("mbart25", [{"x": "a b", "y": "c"}], columns={"source": "x", "target": "y"}) == expected
    assert collate("mbart25", [{"translation": {"de": "h", "en": "a b", "ro": "c"}}]) == expected
    assert collate("t5", [{"translation": {"en": "a b", "ro": "c"}}], src_lang="en", tgt_lang="ro") == collate(
        "t5", [ROW]
    )


def test_add_prefix_space_is_the_tokenizer_s_option():
    rows = [{"source": "a b", "target": " c d"}]
    expected = tiny.tokenizer("bart", add_prefix_space=True)("a b", text_target=" c d")
    batch = collate("bart", rows, add_prefix_space=True, padding="longest")
    assert (batch["input_ids"], batch["labels"]) == ([expected.input_ids], [expected.labels])
    assert batch["input_ids"] != collate("bart", rows, padding="longest")["input_ids"]


def test_a_batch_takes_the_narrowest_bucket_that_holds_it():
    collator = Seq2SeqCollator(
        tiny.tokenizer("t5"), max_source_length=16, max_target_length=8, length_buckets=[10, (4, 3)]
    )
    batches = [
        collator([{"source": "a " * n, "target": "b " * m}]) for n, m in [(3, 2), (3, 3), (9, 1), (10, 1), (99, 99)]
    ]
    widths = [(batch["input_ids"].shape[1], batch["labels"].shape[1]) for batch in batches]
    assert widths == [(4, 3), (10, 8), (10, 8), (16, 8), (16, 8)]


def test_ids_are_kept_and_a_short_batch_is_filled():
    batch = collate(
        "t5", [ROW | {"id": 70}, ROW | {"id": "text"}], batch_size=3, max_source_length=4, max_target_length=2
    )
    assert batch["ids"] == [70, 1, -1]
    assert (batch["attention_mask"][2], batch["labels"][2]) == ([0] * 4, [-100] * 2)


def test_sources_alone_give_the_encoder_s_inputs():
    assert set(collate("t5", [{"source": "a"}])) == {"input_ids", "attention_mask", "ids"}


def test_the_tokenizer_s_languages_serve_and_are_never_changed():
    own, other = tiny.tokenizer("mbart25", src_lang="en_XX", tgt_lang="ro_RO"), tiny.tokenizer("mbart25")
    assert Seq2SeqCollator(own)([ROW])["labels"].tolist() == collate("mbart25", [ROW])["labels"]
    Seq2SeqCollator(other, src_lang="de_DE", tgt_lang="fr_XX")([ROW])
    assert (other.src_lang, other.tgt_lang) == ("en_XX", None)


def test_cuts_are_reported(caplog):
    collate("t5", [{"source": "a b c d", "target": "a"}] * 10, max_source_length=3)
    assert "In 10 rows so far, the source lost its end to max_source_length." in caplog.text


def test_a_tokenizer_with_no_pad_token_is_refused():
    (tokenizer := tiny.tokenizer("t5")).pad_token = None
    with pytest.raises(UserError, match="no pad token"):
        Seq2SeqCollator(tokenizer)


@pytest.mark.parametrize(
    ("family", "rows", "options", "message"),
    [
        ("mbart25", [ROW], {"tgt_lang": "ro"}, "tgt_lang is 'ro'.*Did you mean 'ro_RO'"),
        ("mbart50", [ROW], {"src_lang": "qq_QQ"}, "src_lang is 'qq_QQ'.*Choose from: ar_AR"),
        ("mbart50", [ROW], {"tgt_lang": None}, "Set tgt_lang"),
        ("mbart25", [ROW], {"max_target_length": 2}, "max_target_length is 2, which the special tokens alone fill"),
        ("t5", [ROW], {"max_source_length": 3, "prefix": "a b "}, "The prefix takes 2 tokens"),
        ("t5", [ROW], {"max_source_length": 0}, "max_source_length=0: .*greater than 0"),
        ("t5", [ROW], {"src_lang": "en"}, "src_lang has no effect"),
        ("t5", [ROW], {"add_prefix_space": True}, "add_prefix_space has no effect"),
        ("t5", [ROW], {"padding": "shortest"}, "padding must be"),
        ("t5", [ROW], {"padding": "longest", "length_buckets": [8]}, "length_buckets has no effect"),
        ("t5", [ROW], {"length_buckets": [(8, 200)]}, r"length_buckets has \(8, 200\)"),
        ("t5", [ROW], {"columns": {"article": "source"}}, "the field comes first"),
        ("t5", [ROW], {"columns": {"source": "sorce"}}, "Row 0 has no column 'sorce'"),
        ("t5", [ROW, ROW], {"batch_size": 1}, "2 rows, but batch_size is 1"),
        ("t5", [], {}, "one dict or more"),
        ("t5", ROW, {}, "one dict or more"),
        ("t5", [ROW, {"source": "a"}], {}, "Row 1 has no target"),
        ("t5", [ROW, ROW | {"target": " "}], {}, "Row 1: target is empty"),
        ("t5", [{"text": "a"}], {}, "Row 0, field 'source': it is missing"),
        ("t5", [ROW | {"source": [{"role": "user", "content": "a"}]}], {}, "plain text, not messages"),
        ("t5", [{"translation": {"en": "a", "ro": "b"}}], {}, "src_lang must say which"),
        (
            "t5",
            [{"translation": {"en": "a", "ro": "b"}}],
            {"src_lang": "en", "tgt_lang": "de"},
            "no 'de', which is tgt_lang",
        ),
        ("t5", [{"input_ids": [4, 1], "labels": [-100, 4]}], {}, "Only the end of labels may be -100"),
        ("t5", [{"input_ids": [[4], [4, 1]]}], {}, "a flat list of integers"),
        ("t5", [{"input_ids": [4, 1], "attention_mask": [1]}], {}, "1 entries for 2 tokens"),
        ("t5", [{"input_ids": [4, 1]}], {"prefix": "a"}, "already tokenised, so prefix has no effect"),
    ],
)
def test_a_mistake_is_refused_by_name(family, rows, options, message):
    with pytest.raises(UserError, match=message):
        collate(family, rows, **options)
