"""Scores token sequences with a transformers model. It knows nothing of MMLU."""
