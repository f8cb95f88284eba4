"""From the plan to tensors: the latent cache and the batches."""
