# Plain BART. It predicts no rating.
base: bart-senti
rating_task: false
