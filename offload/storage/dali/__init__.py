"""Reads through NVIDIA DALI pipelines."""
