"""Teaching an encoder-decoder to write each source's target."""
