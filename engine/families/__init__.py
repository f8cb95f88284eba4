"""One package for each family of models. `table.py` lists them, and no code outside knows one from another."""
