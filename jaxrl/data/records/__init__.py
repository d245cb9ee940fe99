"""Records of any layout, rewritten with TRL's fields and one form of a message."""
