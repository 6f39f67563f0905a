"""`evaluate` timed beside its peers, for `mmlu-fast bench` and the suites in bench/."""
