"""Changes of version: what commands ask for, and the loop that carries it out."""
