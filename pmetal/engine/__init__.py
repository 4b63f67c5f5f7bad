"""The inference engine: takes prompts' token ids, and samples completions in batches."""
