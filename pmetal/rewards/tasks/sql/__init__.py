"""The `sql` reward."""
