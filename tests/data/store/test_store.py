import hashlib
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.data.example import Cut, Example
from jaxrl.data.records.record import ImageInfo
from jaxrl.data.store.cache import cached, uncached
from jaxrl.data.store.mixture import Component, combine
from jaxrl.data.store.report import FileReport

IDS = np.array([1, 2, 3], np.int32)
PLAIN = Example(IDS, (IDS[1:],), np.array([True, False]))


def writing(examples):
    def write(writer):
        for number, example in enumerate(examples):
            writer.add(example, file=0, number=number, size=len(example), prompt_key=number)
        return writer.finish([FileReport("a", "row")], [None], [])

    return write


def component(examples, weight=None):
    return Component("a", uncached(writing(examples)), weight, {})


def dataset_of(*examples):
    return combine([component(examples)])[0]


def labelled(label):
    """An example whose first token and extras all tell its label."""
    return Example(
        np.array([label, 1], np.int32), extras={"label": np.array(label)}, token_extras={"score": np.full(2, label / 2)}
    )


def test_a_store_gives_back_cuts_images_and_the_scored_tokens():
    picture, cut = ImageInfo("cat.png", "digest", 4, 3, 0, 1, 64), Cut(1, 2, (70_000, 8))
    example = uncached(writing([replace(PLAIN, images=(picture,), cuts=(cut,))]))[0]
    assert (example.images, example.cuts) == ((picture,), (cut,))
    assert (example.prompt.tolist(), example.answers[0].tolist()) == ([1, 2, 3], [2, 3])
    assert example.trained.tolist() == [True, False]


@pytest.mark.parametrize(
    "array",
    [
        np.array(True),
        np.array([0.1, np.nan], np.float64),
        np.arange(10).reshape(2, 5).T,
        np.array([1.5, -2], jnp.bfloat16),
        np.zeros((0, 3), np.uint8),
    ],
    ids=["scalar", "float64", "transposed", "bfloat16", "empty"],
)
def test_extras_come_back_from_the_cache_with_their_dtype_and_shape(array, tmp_path):
    for_each_token = np.stack([array] * len(PLAIN))
    cached(tmp_path, "key", writing([replace(PLAIN, extras={"x": array}, token_extras={"x": for_each_token}), PLAIN]))
    store = cached(tmp_path, "key", lambda _: pytest.fail("the store was written again"))
    np.testing.assert_array_equal(store[0].extras["x"], array, strict=True)
    np.testing.assert_array_equal(store[0].token_extras["x"], for_each_token, strict=True)
    assert store[1].extras == store[1].token_extras == {}


def test_a_mixture_and_its_held_out_part_keep_each_examples_extras(monkeypatch):
    monkeypatch.setattr("jaxrl.data.store.store._BATCH_BYTES", 3000)
    parts = [component([labelled(n) for n in range(20)], 1), component([labelled(n) for n in range(50, 58)], 2)]
    train, held_out = combine(parts, eval_fraction=0.2)
    examples = [*train.examples, *held_out.examples]
    assert {int(example.prompt[0]) for example in examples} == {*range(20), *range(50, 58)}
    for example in examples:
        assert example.extras["label"] == example.prompt[0] == 2 * example.token_extras["score"][1]


def test_an_added_extra_joins_the_stored_ones_and_leaves_the_digest():
    dataset = dataset_of(labelled(4), labelled(5))
    extended = dataset.with_extra("reference", np.array([0.5, 0.25]))
    assert [dict(x.extras) for x in extended.examples] == [
        {"label": 4, "reference": 0.5},
        {"label": 5, "reference": 0.25},
    ]
    assert (extended.digest, list(dataset.examples[0].extras)) == (dataset.digest, ["label"])
    with pytest.raises(ValueError, match="3 values for 2 examples"):
        dataset.with_extra("reference", np.zeros(3))


def test_the_digest_without_extras_is_the_one_that_stored_runs_resume_by():
    lengths_and_tokens = np.array([3, 1, 2, 3, 2, 2, 3, 2], "<i4").tobytes() + bytes([True, False])
    expected = hashlib.sha256(hashlib.blake2b(lengths_and_tokens, digest_size=16).digest()).hexdigest()
    assert dataset_of(PLAIN).digest == expected


def test_the_digest_follows_stored_extras():
    zeros, ones = np.zeros(5), np.ones(5)
    changes = [{}, {"extras": {"x": zeros}}, {"extras": {"x": ones}}, {"extras": {"y": ones}}]
    changes.append({"token_extras": {"x": ones}})
    assert len({dataset_of(replace(PLAIN, **change)).digest for change in changes}) == len(changes)
