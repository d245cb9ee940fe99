"""Timings of jaxrl against its peers. Run them as `python -m benchmarks [NAME ...]` on an idle machine."""
