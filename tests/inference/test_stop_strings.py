import jax
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl import UserError
from jaxrl.inference.stop_strings import StopStrings

TEXT = st.text("ab é€😀\n", min_size=1, max_size=40)


@pytest.fixture(scope="module")
def tokenizer(model_dir):
    return transformers.AutoTokenizer.from_pretrained(model_dir)


@pytest.fixture(scope="module")
def model(model_dir):
    return jaxrl.load_model(model_dir, mesh={"fsdp": 1})


@settings(max_examples=100, derandomize=True, deadline=None)
@given(text=TEXT, strings=st.lists(TEXT.map(lambda x: x[:3]), min_size=1, max_size=2), stride=st.integers(1, 40))
def test_the_first_stop_string_is_found_however_many_tokens_come_at_once(tokenizer, text, strings, stride):
    tokens, find = tokenizer.encode(text, add_special_tokens=False), StopStrings(tokenizer, strings)
    ends = [n for n in range(len(tokens) + 1) if any(x in tokenizer.decode(tokens[:n]) for x in strings)]
    found = (find(tokens[: seen + stride], seen) for seen in range(0, len(tokens), stride))
    assert next(filter(None, found), None) == min(ends, default=None)


def test_an_answer_streams_in_pieces_and_ends_with_its_stop_string(model):
    options, pieces = {"max_new_tokens": 40, "temperature": 1.0}, []
    (whole,) = jaxrl.generate(model, ["Hi"], **options)
    assert jaxrl.generate(model, ["Hi"], on_text=pieces.append, **options) == [whole] == ["".join(pieces)]
    assert len(pieces) > 5
    stop = next(x for x in whole[5:] if x.isascii() and x.isalpha())
    assert jaxrl.generate(model, ["Hi"], stop_strings=stop, **options) == [whole[: whole.index(stop) + 1]]
    samples = jaxrl.sample(model, ["Hi"], jax.random.key(0), stop_strings=[stop], **options)
    assert model.tokenizer.decode(samples.targets[samples.mask][-1:]) == stop


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_strings": ["a", ""]}, "none of them empty"),
        ({"stop_strings": 7}, "list of texts"),
        ({"on_text": print}, "one at a time"),
    ],
)
def test_what_cannot_stop_or_stream_is_refused(model, options, message):
    with pytest.raises(UserError, match=message):
        jaxrl.generate(model, ["a", "b"], **options)
