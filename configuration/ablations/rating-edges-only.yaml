# The paper's model with rating edges only.
base: paper
time_edges: false
