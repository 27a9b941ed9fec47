"""Carries out the recovery policy on a real cluster."""
