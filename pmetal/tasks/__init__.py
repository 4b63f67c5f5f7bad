"""The chat endpoint, and the task apps that call it."""
