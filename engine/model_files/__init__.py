"""From what the user named to a complete checkpoint of some family."""
