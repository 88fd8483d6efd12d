# The paper's Movies domain. docs/training.md says which parts of its protocol are our assumption.
base: paper
data: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Movies_and_TV_5.json.gz
length_filter: true
validation_size: 20000
test_size: 20000
