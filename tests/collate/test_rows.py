import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.collate.rows import decoder_rows, sum_by_answer
from jaxrl.data.batching.packing import fill_rows
from jaxrl.data.example import Example

LENGTH = 48
SHAPES = st.lists(st.tuples(st.integers(1, 4), st.lists(st.integers(1, 4), min_size=1, max_size=3)), max_size=3)


def numbered(shapes):
    """Examples in which every token is different."""
    ids = iter(range(1, 1000))

    def take(count):
        return np.array([next(ids) for _ in range(count)])

    return [Example(take(prompt), tuple(map(take, answers)), np.ones(sum(answers), bool)) for prompt, answers in shapes]


@settings(deadline=None, derandomize=True)
@given(SHAPES)
def test_each_target_is_predicted_from_exactly_its_prompt_and_the_answer_so_far(shapes):
    examples = numbered(shapes)
    packed = fill_rows(examples, [list(range(len(examples)))], LENGTH)
    ids, positions, until, targets = (np.asarray(x[0]) for x in jax.jit(decoder_rows)(packed)[:4])

    seen = {}
    for query in np.flatnonzero(targets != -100):
        keys = [key for key in range(query + 1) if query < until[key]]
        assert positions[keys].tolist() == list(range(len(keys)))
        seen[targets[query]] = ids[keys].tolist()
    assert seen == {
        token: [*example.prompt, *answer[:index]]
        for example in examples
        for answer in example.answers
        for index, token in enumerate(answer)
    }
    assert (until > np.arange(LENGTH)).all()


def test_sums_go_to_the_example_and_answer_whatever_row_holds_them():
    packed = fill_rows(numbered([(1, [1, 2]), (2, [1, 1]), (1, [1, 1])]), [[2, 0], []], 8)
    assert sum_by_answer(packed.tokens, packed, 3, 2).tolist() == [[2, 3 + 4], [0, 0], [10, 11]]
