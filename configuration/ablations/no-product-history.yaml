# The paper's model without the product's history (HHRRS-PR).
base: paper
product_graph: false
