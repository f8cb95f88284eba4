"""What a run has learned: what to ask the model, and what its answers mean. No module here needs torch."""
