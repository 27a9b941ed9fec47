"""Finds the errors in log text: `lines` takes a line apart, `known` is the table, and `scanner` joins them."""
