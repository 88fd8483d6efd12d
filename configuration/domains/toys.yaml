# The paper's Toys domain. docs/training.md says which parts of its protocol are our assumption.
base: paper
data: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Toys_and_Games_5.json.gz
length_filter: true
validation_size: 8000
test_size: 8000
