"""The HTTP API behind `hhrrs serve`, and the page that `hhrrs app` adds to it."""
