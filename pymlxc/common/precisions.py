"""Apart from the kernels, so that `--help` can list these without loading native code."""

PRECISIONS = ("float32", "bfloat16")
