"""Speculative decoding: the drafters, and the choice of how many tokens to draft."""
