"""cffi bindings to mlx-c, and LoRA training on them."""
