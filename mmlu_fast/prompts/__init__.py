"""From questions to the exact text of each prompt, and from text to tokens."""
