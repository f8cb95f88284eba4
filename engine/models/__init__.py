"""Model families and their files. Nothing outside this package branches on the family."""
