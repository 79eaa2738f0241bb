"""The mathematics, written once against the interface in `engine`."""
