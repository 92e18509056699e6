"""One adapter for each kind of server, and mpirun."""
