"""The kernels that choose a call's keys, make its tail, and audit its output."""
