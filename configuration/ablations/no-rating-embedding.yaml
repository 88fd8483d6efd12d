# The paper's model without the history's rating embeddings (HHRRS-HR).
base: paper
rating_embedding: false
