"""The one way to run work in a process of its own: with progress, cancelling, and turns on the GPU."""
