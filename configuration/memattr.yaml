# The mechanism of Liu and Wan (2019) on BART: id embeddings, and one memory of earlier reviews. It predicts no rating.
base: bart
memory_network: true
customer_graph: true
product_graph: true
mixed_graph: true
customer_embedding: true
history_size: 10
max_history_length: 50
summaries_in_nodes: false
# No other part of HHRRS reads the histories.
rgcn_layers: 0
time_edges: false
rating_edges: false
rating_embedding: false
customer_summaries: 0
phrase_bias: false
rating_bias: false
