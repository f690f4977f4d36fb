"""What `packages=` asks for, read in the user's process. `managers.environments` builds it."""
