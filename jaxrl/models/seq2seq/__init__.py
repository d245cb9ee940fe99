"""T5, mT5, BART and mBART as one encoder-decoder."""
