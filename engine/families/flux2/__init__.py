"""FLUX.2 Klein, 4B and 9B."""
