"""The Metal kernels' bindings, their fallbacks in plain MLX, and the choice between the two."""
