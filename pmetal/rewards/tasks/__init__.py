"""Rewards that pose their own task: each reads its own columns, and writes its own instruction."""
