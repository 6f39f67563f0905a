"""Weights as they are stored: files here or on the hub, and the formats that they are packed in."""
