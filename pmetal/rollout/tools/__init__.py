"""Tools and environments: users' functions that the policy calls, as in TRL."""
