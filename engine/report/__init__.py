"""What a run has learned. Only `measuring` and `prober` need torch, and they run as a job."""
