"""A caller's model, and all that can be known of it without running it."""
