# The paper's model without the sentiment gate (HHRRS-SEG).
base: paper
sentiment_gate: false
