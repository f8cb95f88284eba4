"""One function for each kind of problem, and the report that gathers them."""
