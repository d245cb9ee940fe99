"""A model's weights, between safetensors files and the devices' shards."""
