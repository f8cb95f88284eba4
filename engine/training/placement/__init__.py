"""What is held where: planned on meta tensors, and then followed as the model loads."""
