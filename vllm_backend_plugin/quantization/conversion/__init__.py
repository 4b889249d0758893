"""Makes an int8 checkpoint of a float one."""
