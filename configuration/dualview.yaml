# The mechanism of Chan et al. (2020) on BART: a second rating classifier on the decoder, and an inconsistency loss.
base: bart-senti
dual_view: true
