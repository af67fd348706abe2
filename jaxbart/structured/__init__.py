"""Schemas, patterns and stop strings, as automata over a model's tokens.

A schema becomes a regular expression, that an automaton over bytes, and that one over tokens.
"""
