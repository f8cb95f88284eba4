"""One reader for each kind of dataset, and what they share. Start reading at `reading.py`."""
