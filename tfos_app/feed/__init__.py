"""Rows on their way from the source to a worker: checked, dealt, spooled and scheduled."""
