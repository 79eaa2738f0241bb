"""The command line. It only wires arguments to the API, and prints."""
