"""Row formats: how examples lie in a microbatch, what they cost, and how they are shown."""
