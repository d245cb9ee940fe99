"""What a mixture of experts computes: tokens sorted by expert, and a product for each expert's share of them."""
