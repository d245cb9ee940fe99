"""The loss that spreads tokens over a model's experts, and the metrics of their load."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeFloat

from jaxrl.errors import UserError
from jaxrl.models.base import Model, Spec
from jaxrl.models.decoder.context import Routing
from jaxrl.models.decoder.spec import DecoderSpec
from jaxrl.objectives.config import ObjectiveConfig
from jaxrl.settings import Section

KEY = "objective.router_aux_loss_coef"
AUX_LOSS = "aux_loss"
ROUTER_METRICS = (AUX_LOSS, "experts/max_load", "experts/frac_unused")

_LARGE_COEFFICIENT = 0.1
"""A hundred times transformers' default. gpt-oss's `config.json` has 0.9."""

ByExpert = Float[Array | np.ndarray, "layers experts"]


class RouterKeys(Section):
    router_aux_loss_coef: NonNegativeFloat | None = None
    """The weight of the loss that balances the experts' load; by default the model's own. 0 turns it off."""


class RouterSums(NamedTuple):
    """The sums of a `Routing`, which add up over microbatches."""

    load: ByExpert
    probability: ByExpert


def router_sums(routing: Routing | None) -> RouterSums | None:
    return RouterSums(routing.load, routing.probability) if routing else None


def added_up(parts: Iterable[RouterSums | None]) -> RouterSums | None:
    """The sums over all the parts, which are on the host. None if none of them has any."""
    found = [part for part in parts if part]
    return RouterSums(*np.sum(found, axis=0, dtype=float)) if found else None


class LoadBalancing(NamedTuple):
    """The auxiliary loss of a model with experts (Fedus et al. 2021, arXiv:2101.03961, equations 4 to 6)."""

    coefficient: float
    layers: int
    """Those that have experts."""
    experts: int
    active: int
    warnings: tuple[str, ...] = ()

    def loss(self, load: ByExpert, probability: ByExpert) -> Float[Array | np.ndarray, ""]:
        """`experts * sum(share of the tokens * mean probability)`, with all layers pooled, as in transformers.

        Given the whole batch's `load`, the losses of its microbatches' `probability` add up to the batch's.
        """
        tokens = (load.sum() / self.active).clip(min=1)
        return self.experts * (load.sum(0) / tokens * probability.sum(0) / tokens).sum()

    def metrics(self, sums: RouterSums) -> dict[str, float]:
        """The `ROUTER_METRICS` of a whole batch, or of a whole set."""
        load = np.asarray(sums.load)
        if not load.any():
            return {}
        values = self.loss(*sums), np.mean(load.max(1) / load.mean(1)), np.mean(load == 0)
        return dict(zip(ROUTER_METRICS, map(float, values), strict=True))


def load_balancing(config: ObjectiveConfig, model: Model[Spec]) -> LoadBalancing | None:
    """That of a run, or None if its model has no experts."""
    if not isinstance(config, RouterKeys):
        return None
    spec, given = model.spec, config.router_aux_loss_coef
    if not isinstance(spec, DecoderSpec) or not spec.experts:
        if given:
            raise UserError(f"{KEY} has no effect, since the model has no experts. Leave it out.")
        return None
    coefficient = (spec.router_aux_loss_coef or 0.0) if given is None else given
    balancing = LoadBalancing(coefficient, spec.expert_layers, spec.experts.count, spec.experts.active)
    if given is not None or coefficient < _LARGE_COEFFICIENT:
        return balancing
    warning = (
        f"The model's config.json sets router_aux_loss_coef to {coefficient:g}, and jaxrl takes that, as TRL does. It "
        f"adds about {coefficient * balancing.active:.2g} to the loss, and balancing the experts may then outweigh "
        f"what is to be learnt. Set {KEY} to 0.001 or to 0, or to {coefficient:g} if you mean it."
    )
    return balancing._replace(warnings=(warning,))
