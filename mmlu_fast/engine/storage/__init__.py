"""Weights as they are stored: files here or on the hub, and their quantised formats."""
