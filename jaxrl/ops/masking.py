"""The values that leave a score or a target out."""

MASKED = -1e30
"""The attention score of a hidden key. It is finite, so that a query with no keys gives no NaN."""

IGNORE = -100
"""The label of a position that is not scored."""
