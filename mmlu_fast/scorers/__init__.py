"""What answers prompts. Resuming, ranks and results are written once, above any of them."""
