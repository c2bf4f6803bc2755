"""Spark ML stages over `fit` and `predict`."""
