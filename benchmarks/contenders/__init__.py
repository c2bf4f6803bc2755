"""One module per contender, whose functions take a `Job` and run in a process of their own."""
