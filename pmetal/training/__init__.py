"""The loop, and what it needs to update, save and resume a policy."""
