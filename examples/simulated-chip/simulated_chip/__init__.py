"""A simulated accelerator. Importing `device` makes it the torch device `sim`."""
