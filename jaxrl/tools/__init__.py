"""What the commands do: train with a report, plan, inspect, check a machine, and the demo."""
