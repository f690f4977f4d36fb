"""What the user is shown: notices, progress, the end of some output, and a call's reports."""
