"""From a file to the arrays of a step: nothing is lost, doubled or mistaken for padding."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.collate.rows import PADDING, decoder_rows
from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.records.pairs import common_length
from jaxrl.data.records.record import Record
from tests import tiny, tiny_xlnet
from tests.data.reading import Reader

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
texts = st.text("cde é", min_size=1, max_size=30)
pairs = st.fixed_dictionaries({"prompt": texts.map("{}?".format), "chosen": texts, "rejected": texts})


@pytest.fixture(scope="module")
def objective_with(model_dir):
    reader, made = Reader(model_dir), {}

    def objective_with(max_length):
        if max_length not in made:
            reader(tuple(tiny.text_pairs(1)), max_length=max_length)
            made[max_length] = reader.job.objective, reader.job.objective.format.encoder
        return made[max_length]

    return objective_with


def encoded(objective, encoder, row):
    record = Record(row, 1, "row 1")
    return encoder.finish(objective.encode(record)), record.notes


def test_an_end_token_that_is_also_the_pad_token_is_attended_to_and_scored(read):
    dataset = read(({"prompt": "p", "chosen": "c", "rejected": "r"},), {"name": "dpo", "layout": "concatenated"})
    assert read.job.pretrained.tokenizer.pad_token_id == tiny.EOS
    rows, _ = read.job.objective.collate(dataset.examples[:], MicrobatchShape(1, 6, (0,))).microbatches[0].rows
    assert rows["chosen_attention_mask"][0, 2:].tolist() == [1, 1, 0, 0]
    assert rows["chosen_labels"][0].tolist() == [-100, -100, tiny.VOCABULARY["c"], tiny.EOS, -100, -100]


@seeded
@given(pairs, st.sampled_from([4, 9, 24, 64]))
def test_what_is_kept_and_what_is_cut_make_up_the_record_and_every_cut_is_reported(objective_with, row, limit):
    example, notes = encoded(*objective_with(limit), row)
    parts = [part.tolist() for part in (example.prompt, *example.answers)]
    assert all(parts)
    assert parts[0][0] == tiny.BOS
    assert len(parts[0]) + max(map(len, parts[1:])) <= limit
    assert bool(example.cuts) == any("lost its" in note for note in notes)
    for cut in sorted(example.cuts, reverse=True):
        parts[cut.part][cut.at : cut.at] = cut.tokens
    decode = objective_with(limit)[1].tokenizer.decode
    assert list(map(decode, parts)) == [f"<s>{row['prompt']}", f"{row['chosen']}</s>", f"{row['rejected']}</s>"]


@seeded
@given(st.lists(pairs, min_size=1, max_size=6))
def test_packed_rows_score_each_answer_token_once_and_feed_the_model_no_label(objective_with, rows):
    objective, encoder = objective_with(24)
    examples = [encoded(objective, encoder, row)[0] for row in rows]
    scored = [[] for _ in examples]
    for microbatch in objective.collate(examples, MicrobatchShape(2, 48, (0, 1))).microbatches:
        packed, inputs = microbatch.rows, decoder_rows(microbatch.rows)
        targets = np.asarray(inputs.targets)
        assert inputs.input_ids.min() >= 0
        assert (targets[packed.example == PADDING] == -100).all()
        for number, tokens in enumerate(scored):
            tokens += targets[(packed.example == number) & (targets != -100)].tolist()
    assert scored == [np.concatenate(example.answers).tolist() for example in examples]


@seeded
@given(st.lists(st.text("ab", max_size=9), min_size=1, max_size=3))
def test_the_common_length_is_that_of_the_longest_shared_start(words):
    assert common_length(*words) == max(n for n in range(len(words[0]) + 1) if {x[:n] for x in words} == {words[0][:n]})


def test_running_text_holds_out_its_end(read, tmp_path):
    (path := tmp_path / "corpus.txt").write_text("\n".join(row["text"] for row in tiny_xlnet.lines(80)))
    objective, model = {"name": "plm", "num_predict": 6, "perm_size": 6}, tiny_xlnet.write_model(tmp_path / "xlnet")
    train = read(path, objective, model={"name": model}, run={"batch_size": 2}, max_length=24, eval_fraction=0.25)
    assert max(train.numbers) <= train.report.kept < min(read.eval.numbers)
    assert read.eval.report.kept == 80 - train.report.kept == pytest.approx(20, abs=4)
