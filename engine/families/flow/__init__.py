"""What flow-matching transformers with separate files have in common."""
