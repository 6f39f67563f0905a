"""The ways of sharing tokens between prompts, and the checks that choose among them."""
