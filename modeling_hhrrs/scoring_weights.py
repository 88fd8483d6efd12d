"""The scorer's weights, which benchmarks/scorer.py fits to model-labelled candidates.

Each feature has three: in the log odds of being true, in those of being publishable, and in ROUGE-1.
"""

WEIGHTS = {
    "is_quote": (0.4, 0.14, -0.011),
    "is_later_clause": (0.639, -1.012, 0.008),
    "is_verbatim": (1.105, -0.107, 0.017),
    "is_cut_at_start": (-0.286, 0.028, -0.007),
    "is_cut_at_end": (-0.287, -0.392, -0.004),
    "novel_fraction": (-0.781, -0.462, 0.01),
    "novel_bigram_count": (-0.451, -0.297, 0.004),
    "habit_fraction": (0.0, 0.0, 0.123),
    "log_earlier_use_count": (0.0, 0.0, 0.266),
    "log_content_length": (-0.116, 0.624, 0.013),
    "review_coverage": (1.205, 1.351, -0.092),
    "copy_recall": (-0.893, 0.962, 0.134),
    "copy_f1": (-0.426, 2.1, 0.448),
    "log_word_count": (-0.053, 0.197, -0.026),
    "excess_word_count": (0.023, -0.345, 0.0),
    "repeated_word_count": (0.049, -0.537, -0.002),
    "consensus": (0.0, 0.611, 0.109),
    "log_agreement": (0.749, 0.708, 0.002),
    "excess_praise": (-0.161, 0.174, -0.034),
    "excess_blame": (-0.581, -0.557, 0.015),
    "mixedness": (0.573, 0.406, -0.14),
    "praise_of_mixed_review": (-2.269, -1.352, 0.001),
    "verbatim_agreement": (0.444, 0.032, 0.005),
    "novel_agreement": (1.013, -0.028, -0.003),
    "intercept": (3.599, -2.178, 0.0),
}

WEIGHTS_WITHOUT_RATINGS = {
    "is_quote": (0.435, 0.167, -0.011),
    "is_later_clause": (0.475, -0.953, 0.008),
    "is_verbatim": (0.465, -0.127, 0.014),
    "is_cut_at_start": (-0.299, -0.03, -0.006),
    "is_cut_at_end": (-0.416, -0.45, -0.004),
    "novel_fraction": (-1.365, -0.372, 0.012),
    "novel_bigram_count": (-0.281, -0.243, 0.005),
    "habit_fraction": (0.0, 0.0, 0.121),
    "log_earlier_use_count": (0.0, 0.0, 0.267),
    "log_content_length": (-0.173, 0.603, 0.013),
    "review_coverage": (2.46, 1.613, -0.087),
    "copy_recall": (-0.945, 0.925, 0.131),
    "copy_f1": (-0.045, 2.228, 0.445),
    "log_word_count": (0.097, 0.117, -0.025),
    "excess_word_count": (-0.046, -0.332, 0.0),
    "repeated_word_count": (0.066, -0.507, -0.002),
    "consensus": (0.0, 0.709, 0.109),
    "intercept": (2.134, -2.699, 0.0),
}
