"""One file for each protocol: its routes, its bodies as prompts, and events and errors as its replies."""
