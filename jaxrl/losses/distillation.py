"""The loss of knowledge distillation (Agarwal et al. 2024, arXiv:2306.13649, equation 1)."""

from numbers import Real

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl.losses.weighted import WeightedSum, masked_sum
from jaxrl.ops.divergence import Logits, token_divergences
from jaxrl.ops.explicit import accepts_explicit_sharding
from jaxrl.ops.output_head import CappedUnembedding, check_temperature


@accepts_explicit_sharding
def distillation_loss(
    hidden: Float[Array, "*batch embed"],
    unembedding: Float[Array, "vocab embed"] | CappedUnembedding,
    teacher_hidden: Float[Array, "*batch teacher_embed"],
    teacher_unembedding: Float[Array, "teacher_vocab teacher_embed"] | CappedUnembedding,
    mask: Bool[Array, "*batch"],
    *,
    beta: float = 1.0,
    temperature: float = 1.0,
) -> WeightedSum:
    """Computes the generalised Jensen-Shannon divergence between a student's and a teacher's next tokens.

    With the student's `p`, the teacher's `q` and `m = beta * q + (1 - beta) * p`, that is
    `beta * KL(q | m) + (1 - beta) * KL(p | m)`. It is exact, and neither it nor its gradient builds either model's
    `[*batch, vocab]` logits. The teacher gets no gradient, and a frozen `unembedding` costs none.

    Args:
        hidden: The student's final hidden states, as for `token_logps`.
        unembedding: Its output head's matrix, or what `LoadedModel.unembedding` returns, which has the model's cap.
        teacher_hidden: The teacher's, which may have another width.
        teacher_unembedding: The teacher's. If one matrix has more rows than the other, those are left out as padding.
        mask: The positions to score. The others cost next to no work.
        beta: A number from 0 to 1, which cannot be traced. 0 gives the forward `KL(q | p)`, and 1 the reverse.
        temperature: Divides both models' logits, after any cap. With a cap, it cannot be traced.

    Returns:
        The sum of the divergences at the scored positions, in float32, and their count. Take its `.mean()`.

    >>> one, student, teacher = jnp.ones((1, 1)), jnp.zeros((2, 1)), jnp.log(jnp.array([[0.9], [0.1]]))
    >>> round(float(distillation_loss(one, student, one, teacher, jnp.array([True])).mean()), 4)
    0.5108
    """
    if not isinstance(beta, Real) or not 0 <= beta <= 1:
        raise ValueError(f"beta must be a Python number from 0 to 1, but is {beta}.")
    mask = jnp.asarray(mask, bool)
    student = _logits("", hidden, unembedding, mask)
    teacher = _logits("teacher_", teacher_hidden, teacher_unembedding, mask)
    check_temperature(temperature, student.cap, teacher.cap)
    return masked_sum(token_divergences(student, teacher, mask, float(beta), temperature).divergence, mask)


def _logits(whose: str, hidden: Array, head: Array | CappedUnembedding, mask: Array) -> Logits:
    table, cap = (head.weight, head.final_logit_softcapping) if isinstance(head, CappedUnembedding) else (head, None)
    if hidden.shape[:-1] != mask.shape or table.shape[1:] != hidden.shape[-1:]:
        raise ValueError(
            f"Expected {whose}hidden [..., D], {whose}unembedding [V, D] and mask [...], "
            f"but got {hidden.shape}, {table.shape} and {mask.shape}."
        )
    return Logits(hidden, table, cap)
