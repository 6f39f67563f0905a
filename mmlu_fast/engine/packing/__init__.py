"""Queries as arrays, the token tree's packs, and the way back from scores to queries."""
