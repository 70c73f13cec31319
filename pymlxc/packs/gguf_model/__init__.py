"""A GGUF file as a model: the tensors, config and tokenizer files that its folder would hold."""
