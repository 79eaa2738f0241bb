"""One file for each command. Import its names from `distcal`."""
