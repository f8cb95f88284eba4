"""Writing to caption files. Nothing else changes a dataset."""
