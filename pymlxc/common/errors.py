"""The exception for native failures."""


class MLXError(RuntimeError):
    """MLX or mlx-c refused or failed a call. The message is the native one."""
