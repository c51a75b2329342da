"""Sampling passes that are driven from Python: `SamplingRun`, and what it shares with the diffusers adapter."""
