"""The report of what customers say about each product: `hhrrs report`."""
