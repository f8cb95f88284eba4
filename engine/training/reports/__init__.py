"""What `tagloom plan` and `tagloom doctor` print. They run in a process of their own."""
