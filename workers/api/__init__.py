"""What users import: calls, maps, handles, channels, Executor and joblib. Built on a client alone."""
