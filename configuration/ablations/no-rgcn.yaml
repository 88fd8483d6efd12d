# The paper's model with the decoder attending straight to the history reviews (HHRRS-Graph).
base: paper
rgcn_layers: 0
