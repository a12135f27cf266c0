"""Reading what a URL names, through fsspec."""
