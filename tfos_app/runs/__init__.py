"""The run folder: its layout, its lock, and what is stored in it."""
