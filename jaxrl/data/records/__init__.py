"""Records of any shape, rewritten with TRL's fields and one form of a message."""
