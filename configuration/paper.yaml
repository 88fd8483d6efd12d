# The paper's model and nothing more: full history texts, gradients through all of them, and no frozen weight.
mean_pooling: false
history_encoder_layers: -1
history_gradients: true
customer_embedding: true
history_size: 3
max_history_length: 400
summaries_in_nodes: false
customer_summaries: 0
phrase_bias: false
rating_bias: false
isolated_review: false
habits_only: false
rating_weight: 1
ordinal_weight: 0
rating_prompt: false
summary_rating: false
copy_head: false
consensus: false
freeze_embeddings: false
frozen_encoder_share: 0
inner_dropout: true
starter_corpus: false
# A batch of 16 is up to 112 full reviews, which exceed the memory of a small machine.
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
