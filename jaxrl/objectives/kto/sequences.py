"""Which answer follows which prompt: a pair's halves, the KL estimate's mismatches, and shared prompts."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool

from jaxrl.data.example import Example
from jaxrl.data.store.dataset import Dataset

LABEL = "label"


def labelled(example: Example, labels: Sequence[bool]) -> Iterator[Example]:
    """An example for each answer, with its label."""
    masks = example.trained_by_answer
    for part, (answer, trained, label) in enumerate(zip(example.answers, masks, labels, strict=True), 1):
        cuts = tuple(cut._replace(part=min(cut.part, 1)) for cut in example.cuts if cut.part in (0, part))
        yield replace(example, answers=(answer,), trained=trained, extras={LABEL: np.array(label)}, cuts=cuts)


def second_halves(dataset: Dataset) -> Bool[np.ndarray, " examples"]:
    """Which examples are the bad half of a pair, and directly follow the good one."""
    origins = np.stack([dataset.files, dataset.numbers, dataset.prompt_lengths])
    is_new = np.diff(origins, prepend=-1).any(axis=0)
    # Several records of a JSON array may start on one line.
    indices = np.arange(len(dataset.examples))
    return (indices - np.maximum.accumulate(indices * is_new)) % 2 == 1


def partners(examples: Sequence[Example]) -> dict[int, int]:
    """For each example of a batch, the one whose answer follows its prompt in the KL estimate.

    The answers are rotated by one place, as in TRL, or as little further as moves the most to another prompt. An
    example that is still left with an answer to its own prompt has no partner.
    """
    firsts: dict[Hashable, int] = {}
    prompts = np.array([firsts.setdefault(_prompt_key(example), n) for n, example in enumerate(examples)])
    shift = max(range(len(prompts)), key=lambda shift: (prompts != np.roll(prompts, shift)).sum())
    others = np.roll(np.arange(len(prompts)), shift)
    return {number: int(other) for number, other in enumerate(others) if prompts[number] != prompts[other]}


def with_answer_of(example: Example, other: Example, room: int) -> Example:
    """The prompt of `example`, and up to `room` tokens of the other's answer."""
    return Example(example.prompt, (other.answers[0][:room],), other.trained[:room], images=example.images)


def sharing_prompts(sequences: Sequence[Example], row_length: int) -> list[list[int]]:
    """The sequences that follow each copy of a prompt. There is a second copy only if a row cannot hold all answers."""
    copies: defaultdict[Hashable, list[list[int]]] = defaultdict(list)
    for number, sequence in enumerate(sequences):
        own, room = copies[_prompt_key(sequence)], row_length - len(sequence)
        with_room = (group for group in own if sum(len(sequences[n].trained) for n in group) <= room)
        if group := next(with_room, None):
            group.append(number)
        else:
            own.append([number])
    return [group for own in copies.values() for group in own]


def joined(sequences: Sequence[Example]) -> Example:
    """One example with the prompt that the sequences share, and the answer of each."""
    cuts = [cut for cut in sequences[0].cuts if cut.part == 0]
    cuts += [cut._replace(part=part) for part, each in enumerate(sequences, 1) for cut in each.cuts if cut.part]
    answers, trained = tuple(each.answers[0] for each in sequences), np.concatenate([x.trained for x in sequences])
    return Example(sequences[0].prompt, answers, trained, images=sequences[0].images, cuts=tuple(cuts))


def _prompt_key(example: Example) -> Hashable:
    return example.prompt.tobytes(), tuple(image.digest for image in example.images)
