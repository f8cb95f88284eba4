"""Settings from files: Tagloom's own, and the recipes of other trainers. No file can name code to run."""
