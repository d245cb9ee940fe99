"""Which examples make a batch, and how they are laid into rows."""
