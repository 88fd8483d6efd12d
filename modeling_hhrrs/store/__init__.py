"""The changes that a shop has made through the server: their file, and their effect on any export."""
