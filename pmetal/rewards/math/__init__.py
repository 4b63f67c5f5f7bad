"""The `accuracy` reward: finds a completion's final answer and compares it with the gold one."""
