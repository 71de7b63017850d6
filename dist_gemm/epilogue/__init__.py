"""Lambdas: traced into programs, which become C++ or run as torch operations."""
