# The paper's Sports domain. docs/training.md says which parts of its protocol are our assumption.
base: paper
data: https://snap.stanford.edu/data/amazon/productGraph/categoryFiles/reviews_Sports_and_Outdoors_5.json.gz
length_filter: true
validation_size: 9000
test_size: 9000
