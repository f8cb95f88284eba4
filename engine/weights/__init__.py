"""Reading any weight file: its header, the spellings of its keys, and its scales. Only `reading` needs torch."""
