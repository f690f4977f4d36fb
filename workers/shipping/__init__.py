"""Code that follows the work: the library itself, the user's project, and whatever `include=` names."""
