"""What the objectives share that train on the policy's own completions."""
