"""A named cluster's own process: a coordinator, and what lets it serve any number of clients and follow a dead one."""
