"""The user's side: launches, dispatch, logs, and the services that workers ask for."""
