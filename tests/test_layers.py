import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from modeling_hhrrs.backbone_packing import map_length_groups, round_to_bucket
from modeling_hhrrs.id_embeddings import WITHHELD_DIGEST, IdTable


@given(st.integers(1, 5000), st.sampled_from([1, 16, 256]), st.sampled_from([1, 2, 4]))
def test_a_bucket_is_stable_and_bounds_the_padding(size, minimum, steps):
    bucket = round_to_bucket(size, minimum, steps)
    assert size <= bucket < size + max(minimum, size / steps)
    assert bucket % minimum == 0 and round_to_bucket(bucket, minimum, steps) == bucket


def test_each_row_gets_the_width_of_its_length_group_in_the_original_order():
    lengths = torch.tensor([3, 400, 5, 390, 4])
    mask = torch.arange(400) < lengths[:, None]
    outputs = map_length_groups(lambda rows, width: torch.stack([rows, torch.full_like(rows, width)], dim=1), mask)
    assert outputs.tolist() == [[0, 5], [1, 400], [2, 5], [3, 400], [4, 5]]


@pytest.mark.parametrize(("is_private", "expected"), [(True, [WITHHELD_DIGEST]), (False, [7])])
def test_only_a_private_id_table_withholds_its_digests(is_private, expected):
    table = IdTable(num_ids=0, size=4, is_private=is_private)
    table.add(torch.tensor([7]))
    assert table.state_dict()["digests"].tolist() == expected
