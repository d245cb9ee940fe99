"""The tool of `configs/grpo-tools.yaml`."""


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    # The model writes the arguments, and a text times a number would be that text repeated.
    return int(a) * int(b)
