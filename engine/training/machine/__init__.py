"""The device, the processes that share a run, and how they are stopped."""
