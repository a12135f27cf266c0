"""Matched runs that say whether streams pay."""
