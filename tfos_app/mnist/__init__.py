"""MNIST, the library's example."""
