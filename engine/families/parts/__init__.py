"""Text encoders and VAEs that several families use."""
