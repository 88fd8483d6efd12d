# The paper's model without the contrastive loss (HHRRS-CL).
base: paper
contrastive_weight: 0
