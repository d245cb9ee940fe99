"""Vision-language models: a tower and a connector in front of the decoder."""
