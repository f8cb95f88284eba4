"""Z-Image: one stream for the picture and the text, each refined a little on its own first."""
