"""`pmetal chat`: a conversation with a model, or with a base and its adapter side by side."""
