"""`run` and `fit`, and what they return."""
