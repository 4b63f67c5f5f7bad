import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.rope_utils import initialize_rope

from pmetal.ops.rope import SharedRope

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.usefixtures("on_cpu")
def test_layers_with_different_rotations_and_passes_with_different_positions_share_no_table():
    kinds = [(16, 1e4, False, None), (16, 1e6, False, None), (16, 1e4, False, YARN)]
    kinds += [(16, 1e3, False, YARN), (8, 1e4, False, None), (16, 1e4, True, None)]
    layers, shared = [initialize_rope(*kind, 256) for kind in kinds], SharedRope()
    original, x = mx.fast.rope, mx.random.normal((3, 2, 1, 16), key=mx.random.key(0))
    for positions in (mx.array([0, 5, 200]), mx.array([1, 6, 201])):
        expected = [layer(x, offset=positions) for layer in layers]
        with shared.replaced():
            found = [layer(x, offset=positions) for layer in layers]
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert mx.fast.rope is original and len(shared._tables) == 4
