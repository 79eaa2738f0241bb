"""The job of `run`: class probabilities, moved to known totals."""
