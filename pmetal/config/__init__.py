"""Every setting, declared once. Flags, TOML keys and the Python API derive from it."""
