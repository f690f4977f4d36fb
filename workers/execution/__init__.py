"""Running one call or item, and the policy for running it again: live, inline and detached alike."""
