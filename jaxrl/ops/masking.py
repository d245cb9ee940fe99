"""The values that leave a score or a target out."""

from jaxtyping import Array, Bool, Int

MASKED = -1e30
"""The attention score of a hidden key. It is finite, so that a query with no keys gives no NaN."""

IGNORE = -100
"""The label of a position that is not scored."""


def out_of_vocabulary(labels: Int[Array, "*batch"], vocabulary: int) -> Bool[Array, "*batch"]:
    """Labels that are neither a token nor -100. Compiled code cannot raise, so they score NaN."""
    return (labels != IGNORE) & ((labels < 0) | (labels >= vocabulary))
