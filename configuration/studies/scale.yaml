# The paper's claim at a size that can decide it. Run it on a GPU, once for each corpus, such as films and hotels.
flags:
  num_train_epochs: 1

tables:
  systems:
    rows:
      bart-senti: {recipe: bart-senti}
      paper: {recipe: paper}
      paper-mean: {recipe: paper, mean_pooling: true}
      dualview: {recipe: dualview}
      hssc: {recipe: hssc}
      memattr: {recipe: memattr}
      default: {}
