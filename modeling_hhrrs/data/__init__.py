"""Reading, cleaning and splitting reviews, and looking up their histories."""
