"""The `python_tests` reward, and the sandbox that generated code runs in."""
