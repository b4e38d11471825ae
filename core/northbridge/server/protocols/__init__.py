"""One file for each API: its request shapes, and how it writes an answer."""
