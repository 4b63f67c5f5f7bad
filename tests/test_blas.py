import os
import subprocess
import sys

# In a process of its own, since the number of threads is read when the library loads.
PRODUCTS = """
import itertools, pmetal, mlx.core as mx, numpy as np
mx.set_default_device(mx.cpu)
random = np.random.default_rng(0)
for m, n, k in itertools.product([1, 8, 9, 17, 64, 65], [192, 1001], [256, 301]):
    x, w, y = (random.standard_normal(shape, np.float32) for shape in [(m, k), (n, k), (m, n)])
    exact = x.astype(np.float64) @ w.T
    np.testing.assert_allclose(mx.array(x) @ mx.array(w).T, exact, atol=2e-4)
    added = mx.addmm(mx.array(y), mx.array(x), mx.array(w).T, alpha=0.5, beta=-2)
    np.testing.assert_allclose(added, 0.5 * exact - 2 * y, atol=2e-4)
"""


def test_thin_products_of_any_shape_are_right_on_several_threads():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", PRODUCTS], env=environment, check=True, timeout=120)
