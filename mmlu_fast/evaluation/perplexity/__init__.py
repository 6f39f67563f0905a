"""Perplexity and KL on running text. Start at study.py."""

from mmlu_fast.evaluation.perplexity.study import perplexity

__all__ = ["perplexity"]
