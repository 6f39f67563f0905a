"""Puts the stages together: data, prompts, the engine, and a result."""
