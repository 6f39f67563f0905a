"""Where weights and states are kept: the plan, loading and streaming."""
