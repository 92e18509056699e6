"""What runs where: a pure function from the node as it is to its next steps. No I/O, no clock."""
