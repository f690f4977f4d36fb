"""The report of what a run has used: its advice, as text, and as a page."""
