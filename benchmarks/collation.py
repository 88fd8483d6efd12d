"""Times the preparation of training batches on one core: history lookup, tokenization and collation.

python benchmarks/collation.py DATA [--tokenizer facebook/bart-base]

The first epoch tokenizes each review; later ones do not. Times are the process's CPU time.
"""

import argparse
import json
import os
import resource
import time
from functools import partial

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from modeling_hhrrs import HHRRSConfig, HHRRSProcessor, HHRRSTrainingArguments, ReviewTable, load_reviews
from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.training.dataset import ExampleCollator, ReviewDataset, TrainingSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="facebook/bart-base")
    parser.add_argument("--batch_size", type=int, default=16)
    args = parser.parse_args()
    torch.set_num_threads(1)
    reviews = read_table(load_reviews(args.data, "train"))
    processor = HHRRSProcessor(AutoTokenizer.from_pretrained(args.tokenizer), rating_scale=10)
    dataset = ReviewDataset(reviews, ReviewTable(reviews), processor)
    dataset.yields_examples = True
    collator = ExampleCollator(processor, HHRRSConfig())  # with the padding to buckets that a GPU gets
    training_arguments = HHRRSTrainingArguments(use_cpu=True)
    for epoch in range(2):
        sampler = TrainingSampler(dataset, training_arguments, args.batch_size, get_epoch=partial(float, epoch))
        start_time = time.process_time()
        count = sum(
            len(batch["labels"]) for batch in DataLoader(dataset, args.batch_size, None, sampler, collate_fn=collator)
        )
        row = {"data": os.path.basename(args.data), "epoch": epoch + 1, "reviews": count}
        row["per_second"] = round(count / (time.process_time() - start_time))
        row["peak_gb"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
