"""The fast ways of running a step. Each is checked against the plain step on the user's card, and timed there."""
