"""What a run leaves: states, saves, samples, validation losses and its journal."""
