"""Times clferry beside each array library's own copies: `python -m clferry.bench`."""
