# BART with a rating head: the paper's strongest baseline. It reads no history.
customer_graph: false
product_graph: false
sentiment_gate: false
isolated_review: false
habits_only: false
rating_weight: 1
ordinal_weight: 0
rating_prompt: false
summary_rating: false
copy_head: false
consensus: false
frozen_encoder_share: 0
starter_corpus: false
