"""The hdtrain command."""
