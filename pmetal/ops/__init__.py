"""Each Metal kernel's binding beside its plain-MLX twin, and the choice between them."""
