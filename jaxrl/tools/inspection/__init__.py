"""What a config trains on, as plain data, taken from the pipeline that training uses and with no weights."""
