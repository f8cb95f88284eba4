"""Which weights learn, and which file comes out. settings/adapters.py lists them."""
