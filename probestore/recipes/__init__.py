"""The recipe schema and loader, and the conversion of completions to labels."""
