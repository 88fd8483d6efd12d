# The paper's model with time edges only.
base: paper
rating_edges: false
