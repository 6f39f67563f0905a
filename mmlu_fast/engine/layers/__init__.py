"""A model taken apart: its layers, their attention, the fused block and the head."""
