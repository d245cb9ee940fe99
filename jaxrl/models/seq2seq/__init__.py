"""T5, BART and mBART as one encoder-decoder."""
