"""Weights that stay where they lie, and come to the device a layer at a time."""
