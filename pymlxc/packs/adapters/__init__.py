"""Adapters as files, in the formats of go-mlx, mlx-lm, PEFT and pymlxc."""
