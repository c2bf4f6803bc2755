"""The authenticated channel between the driver, the agents and the nodes."""
