"""The `objective` section for permutation language modelling."""

from typing import Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from jaxrl.collate.permutation import split_row
from jaxrl.data.batching.streams import ADDED_TOKENS
from jaxrl.data.config import DataConfig
from jaxrl.objectives.config import ObjectiveConfig

_DEFAULT_LENGTH = 512


class Sizes(NamedTuple):
    reuse_len: int
    mem_len: int
    num_predict: int


class PLMConfig(ObjectiveConfig):
    name: Literal["plm"]
    reuse_len: PositiveInt | None = None
    """The tokens at a row's start that go into memory, and by which a stream moves on; by default half of the row."""
    mem_len: NonNegativeInt | None = None
    """The tokens that a stream remembers; by default one and a half times `reuse_len`. 0 for no memory."""
    perm_size: PositiveInt | None = None
    """The size of the blocks that are permuted, which must divide both parts of a row; by default each whole part."""
    num_predict: PositiveInt | None = None
    """The targets in a row; by default `mask_beta` for each `mask_alpha` of its tokens."""
    mask_alpha: PositiveInt = 6
    """A span of `n` words lies among `n * mask_alpha // mask_beta` others."""
    mask_beta: PositiveInt = 1
    """See `mask_alpha`."""
    bi_data: bool = True
    """Whether the second half of the streams read the text backwards."""

    default_learning_rate = 1e-4
    long_name = "PLM"

    def sizes(self, length: int) -> Sizes:
        """The settings for rows of that length, with their defaults. Those that do not suit it raise `ValueError`."""
        reuse_len = self.reuse_len or length // 2
        # A and B need a token each.
        if length - reuse_len < (least := ADDED_TOKENS + 2):
            raise ValueError(
                f"max_length is {length}, and objective.reuse_len takes {reuse_len} of it, which leaves less than the "
                f"{least} tokens of [A, SEP, B, SEP, CLS]. Raise max_length, or lower objective.reuse_len."
            )
        num_predict = self.num_predict or max(length * self.mask_beta // self.mask_alpha, 1)
        # The largest number whose share for the new part leaves out SEP and CLS.
        most = ((length - reuse_len - ADDED_TOKENS + 1) * length - 1) // (length - reuse_len)
        if num_predict > most:
            raise ValueError(
                f"objective.num_predict is {num_predict}, but a row of max_length {length} has room for {most} "
                "targets. Lower objective.num_predict, or raise max_length."
            )
        try:
            split_row(length, reuse_len, num_predict, self.perm_size)
        except ValueError as error:
            raise ValueError(f"with max_length {length}, objective.{error}") from error
        return Sizes(reuse_len, reuse_len * 3 // 2 if self.mem_len is None else self.mem_len, num_predict)

    def resolve_defaults(self, data: DataConfig) -> DataConfig:
        length = data.max_length if "max_length" in data.model_fields_set else _DEFAULT_LENGTH
        self.sizes(length)
        shuffle = data.shuffle and "shuffle" in data.model_fields_set
        return data.model_copy(update={"max_length": length, "shuffle": shuffle})
