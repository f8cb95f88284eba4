"""Reading datasets, and planning epochs over them."""
