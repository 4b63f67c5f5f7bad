"""Each Metal kernel's binding beside its plain-MLX fallback, and the choice between them."""
