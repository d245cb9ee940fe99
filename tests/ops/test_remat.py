import re

import jax
import numpy as np
import pytest
from jax.extend.mlir.passmanager import PassManager

from jaxrl.devices.mesh import MeshConfig, make_mesh
from jaxrl.hub.config import ModelConfig
from jaxrl.hub.pretrained import Pretrained
from tests.devices.chips import chips_of


def live_kernels(traced):
    """JAX lowers a kernel even if nothing reads its results, and leaves it to the compiler to drop."""
    module = traced.lower(lowering_platforms=("tpu",)).compiler_ir()
    PassManager.parse("builtin.module(cse)", module.context).run(module.operation)
    return sorted(re.findall(r'kernel_name = "blockwise_attention_(\w+)"', str(module)))


@pytest.mark.slow
def test_keeping_attention_spares_the_second_forward_kernel_and_keeps_nothing_else(model_dir):
    pretrained, mesh = Pretrained(ModelConfig(name=model_dir)), make_mesh(MeshConfig(), chips_of("v6e-4"))
    spec, ids = pretrained.spec, np.zeros((4, 128), np.int32)

    def kernels_and_kept_bytes(remat):
        model = pretrained.model_class(spec, remat=remat, kernel="pallas")

        def loss(params):
            return model.forward(params, ids, ids, ids + 128)[0].sum()

        params = model.abstract_params(mesh)
        kernels = live_kernels(model.jit(jax.value_and_grad(loss), mesh).trace(params))
        kept = model.jit(lambda params: jax.tree.leaves(jax.vjp(loss, params)[1]), mesh).eval_shape(params)
        return kernels, sum(x.size * x.dtype.itemsize for x in kept)

    (full, least), (kept, more) = map(kernels_and_kept_bytes, ["full", "keep_attention"])
    assert (full, kept) == (["dkv", "dq", "forward", "forward"], ["dkv", "dq", "forward"])
    # Each head's output and its logsumexp, in float32.
    assert more - least == 4 * spec.layers * ids.size * spec.heads * (spec.layer_kinds[0].block.mixer.head_dim + 1)
