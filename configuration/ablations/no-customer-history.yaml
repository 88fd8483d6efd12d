# The paper's model without the customer's history (HHRRS-CR).
base: paper
customer_graph: false
