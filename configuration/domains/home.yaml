# The paper's Home domain. docs/training.md says which parts of its protocol are our assumption.
base: paper
data: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Home_and_Kitchen_5.json.gz
length_filter: true
validation_size: 10000
test_size: 10000
