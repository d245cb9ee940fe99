"""Records TRL's DPO and GRPO losses and gradients: `python -m tests.recorded.trl_losses`.

TRL computes them inside its trainers, so each `_compute_loss` runs on a stand-in for a trainer, whose model gives the
case's log-probabilities. Whatever a case does not set is at the default of TRL's config. It needs the parity extra.
"""

from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import torch
import trl
from accelerate import Accelerator

from tests.recorded.cases import record_cases


def stand_in(config, **attributes):
    """A trainer in evaluation, where TRL does not scale the loss for gradient accumulation."""
    return SimpleNamespace(
        **vars(config) | attributes,
        args=config,
        model=SimpleNamespace(training=False),
        accelerator=Accelerator(cpu=True),
        aux_loss_enabled=False,
        _metrics={"eval": defaultdict(list)},
        _total_train_tokens=0,
    )


def dpo_outputs(case):
    config = trl.DPOConfig(use_cpu=True, bf16=False, **case["options"])
    trainer = stand_in(config, loss_types=config.loss_type, loss_weights=[1.0], precompute_ref_logps=True)
    # TRL's alpha-divergence takes no float64.
    dtype = torch.float32 if config.f_divergence_type == "alpha_divergence" else torch.float64
    tensor = partial(torch.tensor, dtype=dtype)
    logps = tensor(case["chosen_logps"] + case["rejected_logps"], requires_grad=True)
    lengths = torch.tensor(case["chosen_lengths"] + case["rejected_lengths"])[:, None]
    # One token of prompt, then the answer, whose tokens share its log-probability evenly.
    columns = torch.arange(lengths.max() + 1)
    mask = ((columns > 0) & (columns <= lengths)).long()
    token_logps = logps[:, None] / lengths * mask[:, 1:]
    unread = torch.zeros_like(token_logps)
    outputs = SimpleNamespace(log_probs=token_logps, entropy=unread, mean_logits=unread, is_top1=unread.bool())
    inputs = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
    inputs |= {name: tensor(case[name]) for name in ("ref_chosen_logps", "ref_rejected_logps")}

    loss = trl.DPOTrainer._compute_loss(trainer, lambda **_: outputs, inputs, return_outputs=False)
    loss.backward()
    chosen, rejected = logps.grad.chunk(2)
    return {"loss": loss.item(), "grad_chosen": chosen.tolist(), "grad_rejected": rejected.tolist()}


def grpo_outputs(case):
    tensor = partial(torch.tensor, dtype=torch.float64)
    logps, mask = tensor(case["logps"], requires_grad=True), tensor(case["mask"])
    config = trl.GRPOConfig(use_cpu=True, bf16=False, max_completion_length=mask.shape[1], **case["options"])
    trainer = stand_in(
        config,
        epsilon_low=config.epsilon,
        get_gamma_weights=trl.GRPOTrainer.get_gamma_weights,
        _entropy_bonus_enabled=False,
        _get_per_token_logps_and_entropies=lambda *_, **__: (logps, torch.zeros_like(mask), None),
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs |= {
        "advantages": tensor(case["advantages"]),
        "old_per_token_logps": tensor(case["old_logps"]),
        "ref_per_token_logps": tensor(case["ref_logps"]),
        "num_items_in_batch": mask.sum(),
    }

    loss = trl.GRPOTrainer._compute_loss(trainer, None, inputs)
    loss.backward()
    return {"loss": loss.item(), "grad": logps.grad.tolist()}


RECORDERS = {"losses/dpo_losses.jsonl": dpo_outputs, "losses/grpo_losses.jsonl": grpo_outputs}

if __name__ == "__main__":
    for name, outputs_of in RECORDERS.items():
        record_cases(name, outputs_of)
