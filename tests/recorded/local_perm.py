"""Records XLNet's own `_local_perm`: `python -m tests.recorded.local_perm XLNET/data_utils.py`.

It needs TensorFlow 2, and a checkout of https://github.com/zihangdai/xlnet. Each case's `order` replaces the draw.
"""

import ast
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tests.recorded.cases import record_cases


def load_original(path, tf):
    """The one function, since the rest of its file needs TensorFlow 1."""
    source = Path(path).read_text()
    function = next(node for node in ast.parse(source).body if getattr(node, "name", None) == "_local_perm")
    namespace = {"tf": tf, "SEP_ID": 4, "CLS_ID": 3}
    exec(ast.get_source_segment(source, function), namespace)
    return namespace["_local_perm"]


def outputs_of(original, tf, case):
    inputs, targets = (tf.constant(case[name], tf.int64) for name in ("inputs", "targets"))
    is_masked = tf.cast(case["is_masked"], tf.bool)
    # The original shuffles the offsets in a block, and so orders every block as it does the first.
    with patch.object(tf, "random_shuffle", lambda offsets: tf.gather(offsets, case["order"][: case["perm_size"]])):
        results = original(inputs, targets, is_masked, case["perm_size"], len(inputs))
    perm_mask, new_targets, target_mask = (result.numpy().astype(int).tolist() for result in results[:3])
    return {
        "perm_mask": ["".join(map(str, row)) for row in perm_mask],
        "new_targets": new_targets,
        "target_mask": target_mask,
    }


if __name__ == "__main__":
    import tensorflow.compat.v1 as tf

    record_cases("collate/local_perm.jsonl", partial(outputs_of, load_original(sys.argv[1], tf), tf))
