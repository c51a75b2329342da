"""Runs a call: plans it, cuts it into chunks of heads, and takes each through pack, choose, attend and audit."""
