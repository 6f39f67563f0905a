"""What an evaluation returns, and how it is kept on disk."""
