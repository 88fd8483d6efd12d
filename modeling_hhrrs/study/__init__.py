"""Studies: many runs on the same data, and the tables that compare them."""
