"""What `fit` runs on the nodes. Only `recipe` can be imported without TensorFlow."""
