import io
import itertools
import json
import os
import shutil
import time
import tracemalloc
from collections import Counter
from datetime import datetime
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl import UserError
from jaxrl.data.batching.order import in_batches
from jaxrl.data.store.dataset import Examples
from jaxrl.data.store.preparation import Preparation
from jaxrl.data.store.reading import _code_digest
from jaxrl.data.store.selection import hold_out, mix
from jaxrl.data.store.store import Store, is_intact
from tests import tiny, tiny_seq2seq
from tests.data.sources.test_sources import WRITERS
from tests.tiny import assistant, user

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
PACKAGE = Path(jaxrl.__file__).parent
GRPO = {"name": "grpo", "rewards": "exact_match", "max_completion_length": 4}


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_lines(tmp_path / "pairs.jsonl", tiny.text_pairs(12))


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """The sources that were tokenised, with an empty cache to begin with."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names, write = [], Preparation.write
    monkeypatch.setattr(Preparation, "write", lambda *args: names.append(args[1][0].name) or write(*args))
    return names


def test_the_same_pairs_give_the_same_tokens_from_any_file(read, tmp_path):
    rows = tiny.text_pairs(6)
    expected = read(tuple(rows)).digest
    for name, write in WRITERS.items():
        shouted = [{f" {key.upper()}": value for key, value in row.items()} for row in rows]
        (tmp_path / name).write_bytes(write(shouted).replace("\n", "\r\n").encode("utf-16"))
        assert read(tmp_path / name).digest == expected, name
    halves = [tiny.write_lines(tmp_path / f"half-{n}", rows[3 * n :][:3]) for n in range(2)]
    assert read(halves).digest == read(tmp_path / "half-*").digest == expected != read(halves[::-1]).digest


def test_the_same_sentences_give_the_same_tokens_from_any_file_and_a_folder_brings_its_validation(read, tmp_path):
    rows, model = tiny_seq2seq.pairs(5), tiny_seq2seq.write_model(tmp_path / "t5", "t5")
    read_sentences = partial(read, objective="seq2seq", model={"name": model})
    expected = read_sentences(tuple(rows)).digest
    for name, write in WRITERS.items():
        (tmp_path / name).write_bytes(write(rows).replace("\n", "\r\n").encode("utf-8-sig"))
        assert read_sentences(tmp_path / name).digest == expected, name

    (folder := tmp_path / "aligned").mkdir()
    for split, side in itertools.product(["train", "val"], ["source", "target"]):
        lines = [row[side] for row in rows[: 2 if split == "val" else None]]
        (folder / f"{split}.{side}").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_sentences(folder).digest == expected
    assert read.eval.place(-1) == f"{folder}/val.source line 2"
    read_sentences([{"path": folder, "weight": 1}, {"path": tmp_path / "tabs.tsv", "weight": 2}])
    assert read.eval.report.kept == len(read.eval.examples) == 2
    assert (read_sentences(folder / "train.source").digest, read.eval) == (expected, None)


def test_a_bad_row_stops_the_run_or_is_skipped_and_every_finding_keeps_its_file_and_line(read, tmp_path):
    good = {"prompt": "p", "chosen": "c", "rejected": "r"}
    first = tiny.write_lines(tmp_path / "a.jsonl", [good, good | {"chosen": {}}, good | {"rejected": ""}])
    (second := tmp_path / "b.jsonl").write_text(f"{{\n{json.dumps(good | {'chosen': None})}\n{json.dumps(good)}")
    with pytest.raises(UserError, match=r"a\.jsonl line 2, field 'chosen'.*data\.skip_bad_rows=true"):
        read(tmp_path / "*.jsonl")

    for dataset in [read(tmp_path / "*.jsonl", skip_bad_rows=True) for _ in ("written", "cached")]:
        rows = list(dataset.report.rows())
        assert [(row.file, row.number, row.reason, row.kept) for row in rows] == [
            (str(first), 2, "skipped, because it is malformed", False),
            (str(first), 3, "rejected is empty", True),
            (str(second), 1, "skipped, because it is malformed", False),
            (str(second), 2, "dropped, because chosen is null", False),
        ]
        assert "field 'chosen': expected text" in rows[0].detail
        assert (dataset.report.read, dataset.report.kept, dataset.place(2)) == (6, 3, f"{second} line 3")
        assert f"2 of 6 records: skipped, because it is malformed ({first} line 2; {second} line 1)" in next(
            dataset.report.warnings()
        )


def test_what_the_model_cannot_read_is_never_skipped(read):
    with pytest.raises(UserError, match="512 positions"):
        read(({"text": "a"}, {"text": "c" * 600}), "sft", max_length=700, skip_bad_rows=True)


def test_the_cache_is_reused_until_the_data_the_tokenizer_the_template_or_a_limit_changes(
    read, pairs, passes, tmp_path
):
    first = read(pairs)
    again = read(pairs, shuffle=False, run={"seed": 3, "batch_size": 2})
    assert (len(passes), again.digest, again.report) == (1, first.digest, first.report)
    assert read.texts(again) == [
        [f"<s>{x['prompt']}", f"{x['chosen']}</s>", f"{x['rejected']}</s>"] for x in tiny.text_pairs(12)
    ]

    read(pairs, max_length=20)
    read(pairs, {"name": "dpo", "layout": "concatenated"})
    read(pairs, columns={"chosen": "rejected", "rejected": "chosen"})
    read(pairs, model={"name": tiny.write_tokenizer(tiny.write_model(tmp_path / "no-bos"), post="$A")})
    (template := tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    for now in (datetime(2026, 1, 2), datetime(2026, 5, 6), datetime(2027, 1, 2)):
        read(pairs, model={"chat_template_path": template}, now=now)
    assert len(passes) == 7

    # The same size and the same time, as after `cp -p`.
    stat = pairs.stat()
    pairs.write_text(pairs.read_text().replace("?", "!"))
    os.utime(pairs, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert read(pairs).digest != first.digest


def test_an_interrupted_or_damaged_cache_is_never_read(read, pairs, passes, tmp_path, monkeypatch):
    folder = tmp_path / "cache" / "jaxrl" / "data"
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            read(pairs)
    assert list(folder.iterdir()) == []

    (left := folder / "killed.partial").touch()
    os.utime(left, (0, time.time() - 25 * 3600))
    expected = read.texts(read(pairs))
    (stored,) = folder.iterdir()
    for length in (0, 9, 500):
        stored.write_bytes(stored.read_bytes()[:length])
        assert read.texts(read(pairs)) == expected
    assert len(passes) == 5


def test_a_flipped_bit_anywhere_in_the_cache_is_noticed_and_the_tokens_are_made_again(
    read, pairs, passes, tmp_path, caplog
):
    expected = read.texts(read(pairs))
    (stored,) = (tmp_path / "cache" / "jaxrl" / "data").iterdir()
    whole = stored.read_bytes()
    for at in range(len(whole)):
        assert not is_intact(io.BytesIO(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]))
    stored.write_bytes(whole[:9] + bytes([whole[9] ^ 1]) + whole[10:])
    assert read.texts(read(pairs)) == read.texts(read(pairs)) == expected
    assert (len(passes), stored.read_bytes(), caplog.text.count("are damaged")) == (2, whole, 1)


def test_the_caches_key_follows_code_in_any_folder_of_the_package(tmp_path):
    def digest(name, code):
        (tmp_path / name / "new" / "deep").mkdir(parents=True)
        (tmp_path / name / "new" / "deep" / "moved.py").write_text(code)
        return _code_digest(tmp_path / name)

    assert digest("a", "limit = 1") == digest("b", "limit = 1") != digest("c", "limit = 2")


def test_a_change_to_any_module_of_the_package_changes_the_caches_key(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "jaxrl", ignore=shutil.ignore_patterns("__pycache__"))
    modules = list({path.parent: path for path in copy.rglob("*.py")}.values())
    digests = {_code_digest(PACKAGE)}
    assert _code_digest.__wrapped__(copy) in digests
    for module in modules:
        module.write_bytes(module.read_bytes() + b"\nlimit = 1\n")
        digests.add(_code_digest.__wrapped__(copy))
    assert len(digests) == 1 + len(modules) > 10


def test_changed_code_tokenises_again(read, pairs, passes, monkeypatch):
    read(pairs), read(pairs)
    hashed = []
    monkeypatch.setattr("jaxrl.data.store.reading._code_digest", lambda folder: hashed.append(folder) or "changed")
    read(pairs)
    assert (len(passes), hashed) == (2, [PACKAGE])


def test_examples_are_decoded_one_batch_at_a_time():
    made = []
    batches = in_batches(Examples(10**6, lambda index: made.append(index) or index, b""), 4)
    assert (next(batches), next(batches), made) == ([0, 1, 2, 3], [4, 5, 6, 7], list(range(8)))


def test_tokens_unused_for_a_month_are_removed_and_a_run_that_holds_them_goes_on(read, pairs, passes, tmp_path):
    folder = tmp_path / "cache" / "jaxrl" / "data"
    held = read(pairs, max_length=399)
    (unused,) = folder.iterdir()
    expected = read.texts(read(pairs))
    for path in folder.iterdir():
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    read(pairs), read(pairs, max_length=398), read(pairs)
    assert (len(passes), unused.exists()) == (3, False)
    assert read.texts(held) == expected


def test_a_cache_that_cannot_be_written_costs_only_a_warning(read, pairs, caplog):
    assert read(pairs, run={"cache_dir": pairs}).report.kept == 12
    assert "tokens are not cached" in caplog.text


def test_records_with_images_are_read_afresh(read, passes, tmp_path):
    path = tiny.write_lines(tmp_path / "a.jsonl", [{"text": "a"}, {"text": None, "image": "cat.png"}])
    read(path, "sft"), read(path, "sft")
    assert len(passes) == 2


def test_reward_fields_come_back_as_they_were_given(read, passes, tmp_path):
    plain = {"prompt": "p", "answer": 0.5, "tests": [{"in": [1, None], "ok": True}]}
    path = tiny.write_lines(tmp_path / "a.jsonl", [plain])
    record = [read(path, GRPO) for _ in range(2)][1].examples[0].record
    assert (len(passes), record.fields, record.place, str(record.folder)) == (1, plain, f"{path} line 1", str(tmp_path))
    odd = [{"prompt": "p", "answer": "a", "x": x} for x in ((1, 2), Fraction(1, 3), 2**70, b"\xff", {1: 2}, "\ud800")]
    assert [example.record.fields for example in read(tuple(odd), GRPO).examples] == odd


def test_a_run_is_sized_without_decoding_an_example(read, tmp_path, monkeypatch):
    path = tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "p" * n, "answer": "a"} for n in (3, 20, 7)])
    monkeypatch.setattr(Store, "__getitem__", lambda *_: pytest.fail("an example was decoded"))
    dataset, job = read(path, GRPO), read.job
    assert dataset.prompt_lengths.tolist() == [4, 21, 8]
    assert job.objective.make_feed(job.mesh, job.microbatch_shape(dataset), [dataset]).sampler.width >= 21


def test_memory_does_not_grow_with_the_file(read, tmp_path, monkeypatch):
    # How many batches are in hand at the peak is up to the threads.
    monkeypatch.setattr("jaxrl.data.store.preparation._RECORDS_AT_ONCE", 8)
    monkeypatch.setattr("jaxrl.data.store.store._BATCH_BYTES", 2**16)

    def peak(count):
        path = tiny.write_lines(tmp_path / f"{count}.jsonl", [{"text": f"{n:390}"} for n in range(count)])
        tracemalloc.start()
        read(path, "sft")
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    # An example's text alone takes 390 bytes, and its tokens four times that.
    assert peak(1500) - peak(500) < 1000 * 300


@pytest.mark.parametrize("implicit", [False, True])
def test_pairs_with_one_prompt_stay_on_one_side_even_when_it_is_cut_differently(read, implicit):
    def pair(question, length):
        prompt, answers = [user("old " * 20 + f"{question:02}")], {"chosen": "c" * length, "rejected": ""}
        if implicit:
            return {name: [*prompt, assistant(text)] for name, text in answers.items()}
        return {"prompt": prompt} | {name: [assistant(text)] for name, text in answers.items()}

    rows = tuple(pair(question, length) for length in (1, 5, 9) for question in range(20))

    def held_out(seed):
        train = read(rows, eval_fraction=0.25, max_length=60, run={"seed": seed})
        assert sorted([*train.numbers, *read.eval.numbers]) == list(range(60))
        for dataset in (train, read.eval):
            assert dataset.report.findings["rejected is empty"] == dataset.numbers.tolist()
            assert dataset.report.read == dataset.report.kept == len(dataset.examples)
        return Counter(number % 20 for number in read.eval.numbers)

    assert list(held_out(0).values()) == [3] * 5
    assert held_out(0) == held_out(0) != held_out(1)


def test_evaluation_alone_gets_the_part_that_training_held_out(read, pairs):
    read(pairs, eval_fraction=0.3)
    expected = read.eval.digest
    assert read(pairs, eval_fraction=0.3, splits=["eval"]) is None
    assert read.eval.digest == expected


@seeded
@given(
    st.lists(st.integers(0, 30), min_size=2).filter(lambda x: len(set(x)) > 1), st.floats(0.01, 0.99), st.integers(0, 9)
)
def test_a_split_keeps_groups_whole_and_comes_within_half_a_group_of_its_share(prompts, fraction, seed):
    prompts = np.array(prompts, np.uint64)
    held = hold_out(prompts, fraction, seed)
    assert 0 < held.sum() < len(prompts)
    assert not set(prompts[held]) & set(prompts[~held])
    if min(len(set(prompts[held])), len(set(prompts[~held]))) > 1:
        assert abs(held.sum() - fraction * len(prompts)) <= max(Counter(prompts).values()) / 2 + 1e-9


@seeded
@given(st.lists(st.tuples(st.integers(1, 20), st.floats(0.5, 5)), min_size=2, max_size=4), st.sampled_from([None, 0]))
def test_a_mixture_has_its_shares_and_draws_each_example_about_equally_often(sources, seed):
    parts = [100 * number + np.arange(size) for number, (size, _) in enumerate(sources)]
    weights = np.array([weight for _, weight in sources])
    drawn, counts = mix(parts, weights.tolist(), seed)
    assert np.abs(counts - weights / weights.sum() * len(drawn)).max() < 2
    times = [[np.count_nonzero(drawn == example) for example in part] for part in parts]
    assert [sum(each) for each in times] == counts
    assert all(min(each) >= max(max(each) - 1, 1) for each in times)


def test_weighted_sources_have_their_own_columns_and_no_repeat_is_held_out(read, pairs, tmp_path):
    few = tiny.write_lines(tmp_path / "few.jsonl", [{"q": f"Q{n}", "chosen": "c", "rejected": "r"} for n in range(6)])
    sources = [{"path": pairs, "weight": 1}, {"path": few, "weight": 2, "columns": {"prompt": "q"}}]
    dataset = read(sources)
    assert [prompt.startswith("<s>Q") for prompt, *_ in read.texts(dataset)] == [True, False, True] * 12
    assert dataset.report.mixture == [(str(pairs), 12, 12), (str(few), 6, 24)]
    train = read(sources, eval_fraction=0.3)
    assert len(read.eval.examples) == 5
    assert not {prompt for prompt, *_ in read.texts(train)} & {prompt for prompt, *_ in read.texts(read.eval)}


@pytest.mark.parametrize(
    ("weights", "data", "message"),
    [
        ([1, None], {}, "some have none"),
        ([1], {}, "no effect on a single source"),
        ([1, 1e4], {}, "would repeat a source"),
        ([None], {"eval": "x", "eval_fraction": 0.1}, "both set"),
        ([None], {"eval": {"path": "x", "weight": 1}}, "no effect in eval"),
        ([None], {"eval": {"path": "x", "config": "en"}}, "config has no effect"),
        ([None], {"eval": {"path": __file__, "split": "test"}}, "split has no effect"),
        ([None], {"columns": {"prompt": "q", "system": "q"}}, "given to two fields"),
    ],
)
def test_keys_that_cannot_take_effect_are_refused(read, pairs, weights, data, message):
    with pytest.raises(UserError, match=message):
        read([{"path": pairs, "weight": weight} for weight in weights], **data)


def test_one_prompt_cannot_be_divided(read):
    with pytest.raises(UserError, match="all have one prompt"):
        read(({"prompt": "p", "completion": "a"}, {"prompt": "p", "completion": "b"}), "sft", eval_fraction=0.5)
