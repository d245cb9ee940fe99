"""What the commands do: plan, inspect, compare, check a machine, and the demo."""
