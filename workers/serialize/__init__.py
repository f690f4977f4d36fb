"""The user's objects to payloads and back."""
