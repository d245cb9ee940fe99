import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from jaxrl.data.batching.streams import Streams, StreamShape, join_lines, word_start_table
from tests import tiny, tiny_xlnet
from tests.tiny_xlnet import CLS, SEP

FIRST, LINE, WORD = 12, 6, 2
"""Each token of the text is its own place plus `FIRST`. Lines have `LINE` tokens, and words `WORD`."""


def make_streams(tokens=606, line=LINE, seed=0, **changes):
    settings = {"streams": 4, "length": 32, "reuse_len": 12, "mem_len": 18, "bi_data": True} | changes
    lines = np.split(np.arange(tokens) + FIRST, range(line, tokens, line))
    text = join_lines(lines, np.arange(tokens + FIRST) % WORD == 0)
    return Streams(text, StreamShape(**settings, sep_id=SEP, cls_id=CLS), seed)


def all_rows(streams):
    return [streams.row(stream, step) for stream in range(streams.shape.streams) for step in range(streams.steps)]


def halves(row):
    """The places of the reused part with A, and those of B."""
    first, second, _ = np.split(row.input_ids - FIRST, np.flatnonzero(row.input_ids == SEP))
    return first, second[1:]


def test_a_row_is_reuse_a_sep_b_sep_cls_with_its_segments():
    for row in all_rows(make_streams()):
        first, b = halves(row)
        assert len(first) > 12
        assert len(b) > 0
        assert row.input_ids[-2:].tolist() == [SEP, CLS]
        assert row.segment_ids.tolist() == [0] * (len(first) + 1) + [1] * (len(b) + 1) + [2]
        assert len(row.input_ids) == 32
        assert {*np.diff(first) % 606, *np.diff(b) % 606} == {605 if row.is_reversed else 1}


@pytest.mark.parametrize(("count", "bi_data"), [(4, True), (3, False), (1, False)])
def test_each_stream_goes_on_where_it_stopped_and_an_epoch_reuses_every_token(count, bi_data):
    streams = make_streams(streams=count, bi_data=bi_data)
    rows = [[streams.row(stream, step) for step in range(streams.steps)] for stream in range(count)]
    read = np.array([np.concatenate([row.input_ids[:12] for row in own]) for own in rows]) - FIRST
    forwards = read[: 2 if bi_data else count]
    assert (np.diff(forwards) % 606 == 1).all()
    assert set(forwards.ravel()) == set(range(606))
    assert forwards.size - 606 < len(forwards) * 12
    if bi_data:
        assert (read[2:] == forwards[:, ::-1]).all()
    for stream, own in enumerate(rows):
        assert [bool(row.has_past) for row in own] == [False] + [True] * (streams.steps - 1)
        assert {bool(row.is_reversed) for row in own} == {bi_data and stream >= 2}


def test_b_follows_a_half_of_the_time():
    rows = all_rows(make_streams(tokens=6000))
    follows = [abs(b[0] - first[-1]) == 1 for first, b in map(halves, rows)]
    assert np.mean(follows) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("seed", range(10))
def test_b_never_repeats_its_row_or_the_memory_even_in_the_shortest_text(seed):
    tokens = make_streams().shape.least_tokens
    for row in all_rows(make_streams(tokens, seed=seed)):
        first, b = halves(row)
        remembered = (first[0] + np.arange(1, 19) * (1 if row.is_reversed else -1)) % tokens
        assert not set(b) & {*first, *remembered}


@pytest.mark.parametrize(("line", "unit"), [(LINE, LINE), (606, WORD)])
def test_a_ends_with_a_line_or_failing_that_with_a_word(line, unit):
    for row in all_rows(make_streams(line=line)):
        first, _ = halves(row)
        assert first[-1] % unit == (0 if row.is_reversed else unit - 1)


def test_a_reversed_word_starts_with_its_last_piece():
    for row in all_rows(make_streams()):
        expected = (row.input_ids % WORD == row.is_reversed * (WORD - 1)) | np.isin(row.input_ids, [SEP, CLS])
        assert (row.word_starts == expected).all()


def test_rows_follow_from_the_seed():
    same, again, other = ([row.input_ids.tolist() for row in all_rows(make_streams(seed=seed))] for seed in (0, 0, 1))
    assert same == again != other


def word_pieces(folder):
    pieces = ["[UNK]", "a", "f", "##o", "##x", ",", "語"]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("write", "text", "words"),
    [
        (tiny_xlnet.write_tokenizer, "a fox, 語語<eod>", ["▁a", "▁fox", ",", "▁", "語", "語", "<eod>"]),
        (word_pieces, "a fox, 語", ["a", "f##o##x", ",", "語"]),
        (tiny.write_tokenizer, " a café,", ["Ġa", "ĠcafÃ©", ","]),
    ],
)
def test_words_are_found_whichever_way_the_tokenizer_marks_them(tmp_path, write, text, words):
    tokenizer = AutoTokenizer.from_pretrained(write(tmp_path))
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    found = np.split(tokenizer.convert_ids_to_tokens(ids), np.flatnonzero(word_start_table(tokenizer)[ids]))
    assert ["".join(pieces) for pieces in found] == ["", *words]
