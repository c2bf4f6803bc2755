"""Train Keras 3 models on the Spark cluster that holds the data."""
