"""A drawn dataset and a tiny model that draws shapes, for trying everything without a download or a GPU."""
