"""Replays recorded learning curves through the search, and through its peers."""
