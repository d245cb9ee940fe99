"""From sources to cached examples, and the datasets that are drawn from them."""
