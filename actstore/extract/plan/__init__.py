"""From documents to tokens, and to the parts that they are cut into."""
