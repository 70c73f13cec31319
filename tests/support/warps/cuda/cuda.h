// Hides vendor/cuda/cuda.h, whose other declarations need more of MLX than mlx/mlx.h has here.
