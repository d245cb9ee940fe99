"""Meshes, sharding rules, hosts, chips and signals."""
