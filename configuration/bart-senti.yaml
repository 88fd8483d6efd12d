# BART with a rating head: the paper's strongest baseline. It reads no history.
customer_graph: false
product_graph: false
sentiment_gate: false
isolated_review: false
habits_only: false
ordinal_weight: 0
consensus: false
summary_statistics: false
frozen_encoder_share: 0
