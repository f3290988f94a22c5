"""What to try, what to stop and what won, as functions of the trials so far."""
