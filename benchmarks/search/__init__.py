"""Replays recorded learning curves through the search. `record` makes them, and `python -m benchmarks.search` replays."""
