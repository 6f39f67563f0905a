"""GGUF files, read as the transformers models that they were converted from."""
