"""The table of commands, and those that belong to no other package: upkeep, vectors and the demo."""
