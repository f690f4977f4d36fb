"""`packages=`: `wanted` reads the option in the driver, and `building` has `builder` make the environment elsewhere."""
