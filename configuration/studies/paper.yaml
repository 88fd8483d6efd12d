# The paper's experiments, and ablations of the default recipe. A table's first row is its baseline.
flags:
  num_train_epochs: 1

tables:
  systems:
    rows:
      bart-senti: {recipe: bart-senti}
      bart: {recipe: bart}
      first-words: {reference: first-words}
      classifier: {reference: classifier, model_name_or_path: FacebookAI/roberta-base, learning_rate: 3e-5}
      small-classifier: {reference: classifier, model_name_or_path: distilbert/distilbert-base-uncased}
      dualview: {recipe: dualview}
      hssc: {recipe: hssc}
      memattr: {recipe: memattr}
      paper: {recipe: paper}
      default-of-0.5: &published
        {customer_embedding: true, rating_weight: 1, rating_prompt: false, summary_rating: false, copy_head: false}
      default: {}

  # These four tables truncate each history review, which more than halves the cost of a run on films-small.
  ablations:
    flags: &short {max_history_length: 20}
    rows:
      paper-short: &full {recipe: paper, seed: [42, 43, 44]}
      no-customer-history: {recipe: no-customer-history}
      no-product-history: {recipe: no-product-history}
      mixed-graph: {recipe: mixed-graph}
      no-contrastive-loss: {recipe: no-contrastive-loss}
      no-rgcn: {recipe: no-rgcn}
      no-rating-embedding: {recipe: no-rating-embedding}
      no-rating-task: {recipe: no-rating-task}
      no-sentiment-gate: {recipe: no-sentiment-gate}
      time-edges-only: {recipe: time-edges-only}
      rating-edges-only: {recipe: rating-edges-only}

  history-sizes:
    flags: *short
    rows:
      paper-short: *full
      size: {recipe: paper, history_size: [1, 6]}

  contrastive-dropout:
    flags: *short
    rows:
      paper-short: *full
      rate: {recipe: paper, contrastive_dropout: [0.1, 0.3, 0.9]}

  pooling:
    flags: *short
    rows:
      paper-short: *full
      paper-short-mean: {recipe: paper, mean_pooling: true}

  parts-of-the-default:
    flags: *published
    rows:
      default-of-0.5: {}
      default-without-rgcn: {rgcn_layers: 0}
      default-without-history-tokens: {customer_summaries: 0}
      default-without-counts: {phrase_bias: false, rating_bias: false}
