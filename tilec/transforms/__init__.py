"""Rewrites of the IR that both the frontend and the passes make."""
