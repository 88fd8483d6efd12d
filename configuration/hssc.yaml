# The mechanism of Ma et al. (2018) on BART: one rating classifier over the encoder's and the decoder's states.
base: bart-senti
joint_rating_head: true
rating_bias: false
