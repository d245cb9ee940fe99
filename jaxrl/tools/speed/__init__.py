"""`jaxrl selfcheck --speed`: how fast this machine trains and samples, with random weights and no download."""
