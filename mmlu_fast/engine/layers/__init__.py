"""A model taken apart: its blocks, their sublayers, our kernels' stand-ins for them, and the head."""
