"""One adapter for each service. Each imports its client only once it has switched off its telemetry."""
