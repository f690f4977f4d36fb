"""Workers, launches and the queue of calls. It opens no payload, and needs none of the user's packages."""
