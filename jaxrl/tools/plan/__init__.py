"""`jaxrl plan`: whether a config fits a TPU slice."""
