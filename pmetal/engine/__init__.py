"""The inference engine, which samples completions for tokenised prompts in batches."""
