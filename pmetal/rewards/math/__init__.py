"""The `accuracy` reward, which compares a completion's final answer with the gold answer."""
