"""Reading: a selection's steps, and the stream of pieces and blocks that they work on."""
