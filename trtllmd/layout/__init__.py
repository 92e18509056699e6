"""Joins settings, models and the plan into one blueprint for each slot."""
