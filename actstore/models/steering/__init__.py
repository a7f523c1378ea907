"""Running a model under edits: generating text, and scoring it."""
