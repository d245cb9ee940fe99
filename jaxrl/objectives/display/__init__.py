"""A batch's rows as plain data, which the terminal and the pages render."""
