"""Using a trained model. Spark is imported only for data that is in Spark."""
