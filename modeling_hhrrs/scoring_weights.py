"""The scorer's weights, which benchmarks/scorer.py fits to model-labelled candidates.

Each feature has three: in the log odds of being true, in those of being publishable, and in ROUGE-1.
"""

WEIGHTS = {
    "is_quote": (0.4, 0.141, -0.012),
    "is_later_clause": (0.639, -1.012, 0.009),
    "is_verbatim": (1.107, -0.106, 0.015),
    "is_cut_at_start": (-0.286, 0.028, -0.007),
    "is_cut_at_end": (-0.287, -0.392, -0.004),
    "novel_fraction": (-0.765, -0.452, 0.015),
    "novel_bigram_count": (-0.45, -0.297, 0.002),
    "habit_fraction": (0.0, 0.0, 0.178),
    "log_earlier_use_count": (0.0, 0.0, 0.259),
    "log_content_length": (-0.113, 0.625, 0.013),
    "review_coverage": (1.205, 1.351, -0.09),
    "copy_recall": (-0.887, 0.964, 0.133),
    "copy_f1": (-0.391, 2.108, 0.455),
    "log_word_count": (-0.057, 0.196, -0.026),
    "excess_word_count": (0.023, -0.345, 0.0),
    "repeated_word_count": (0.05, -0.537, -0.002),
    "consensus": (0.0, 0.612, 0.11),
    "log_agreement": (0.75, 0.707, 0.002),
    "excess_praise": (-0.159, 0.175, -0.034),
    "excess_blame": (-0.578, -0.556, 0.016),
    "mixedness": (0.573, 0.406, -0.138),
    "praise_of_mixed_review": (-2.268, -1.352, 0.0),
    "verbatim_agreement": (0.443, 0.032, 0.005),
    "novel_agreement": (1.011, -0.021, -0.001),
    "intercept": (3.588, -2.182, 0.0),
}

WEIGHTS_WITHOUT_RATINGS = {
    "is_quote": (0.435, 0.167, -0.012),
    "is_later_clause": (0.475, -0.953, 0.009),
    "is_verbatim": (0.468, -0.127, 0.012),
    "is_cut_at_start": (-0.299, -0.03, -0.006),
    "is_cut_at_end": (-0.415, -0.45, -0.005),
    "novel_fraction": (-1.35, -0.368, 0.015),
    "novel_bigram_count": (-0.279, -0.242, 0.003),
    "habit_fraction": (0.0, 0.0, 0.175),
    "log_earlier_use_count": (0.0, 0.0, 0.26),
    "log_content_length": (-0.17, 0.603, 0.013),
    "review_coverage": (2.464, 1.612, -0.085),
    "copy_recall": (-0.942, 0.927, 0.13),
    "copy_f1": (-0.02, 2.235, 0.452),
    "log_word_count": (0.094, 0.116, -0.024),
    "excess_word_count": (-0.046, -0.332, 0.0),
    "repeated_word_count": (0.067, -0.507, -0.002),
    "consensus": (0.0, 0.71, 0.11),
    "intercept": (2.124, -2.701, 0.0),
}
