"""Running a model without training it: loading, sampling, beam search, reward models and `generate`."""
