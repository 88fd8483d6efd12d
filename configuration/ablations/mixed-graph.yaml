# The paper's model with both histories in one graph (HHRRS-MIX).
base: paper
mixed_graph: true
