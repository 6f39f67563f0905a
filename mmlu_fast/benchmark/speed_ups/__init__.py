"""`mmlu-fast bench --kernels`: the heads and tree attention, each beside the other ways to compute the same."""
