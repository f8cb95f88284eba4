"""From gradients to changed weights. settings/optimizers.py lists the optimizers."""
