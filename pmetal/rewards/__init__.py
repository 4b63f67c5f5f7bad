"""Group -> ScoredGroup: rules, users' functions and reward models, scored in the background."""
