"""Loads datasets from files, folders and the Hugging Face Hub, and turns rows into problems."""
