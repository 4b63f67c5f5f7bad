"""Task apps: HTTP environments that own the problems and give the reward."""
