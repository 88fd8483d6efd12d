# The paper's model without the rating task (HHRRS-SC).
base: paper
rating_task: false
