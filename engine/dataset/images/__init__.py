"""Opening pictures, and the sizes that they train at."""
