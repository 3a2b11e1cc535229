"""Every private name and version difference of the libraries. tests/compat holds each to its contract."""
