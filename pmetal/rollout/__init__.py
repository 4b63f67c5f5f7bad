"""Problems in, groups of sampled completions out."""
