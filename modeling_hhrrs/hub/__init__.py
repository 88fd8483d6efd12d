"""Model cards and Inference Endpoint files. A save copies their results, but not this code."""
