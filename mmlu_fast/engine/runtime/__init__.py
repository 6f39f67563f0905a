"""Devices, transfers, tolerances and failures."""
