"""headrace trains Mixture-of-Experts language models.

The public interface is the command line and the files that it writes. Every module in this package is internal.
"""
