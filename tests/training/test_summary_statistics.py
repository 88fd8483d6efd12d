import pytest
import torch
from support.factories import create_model, generate_reviews

from modeling_hhrrs.data.reading import read_table
from modeling_hhrrs.training.fitting import fit_to_reviews


def fit_statistics(bart, *data_sets, **settings):
    model = create_model(bart, **settings)
    for reviews in data_sets:
        fit_to_reviews(model, read_table(reviews))
    return model.summary_statistics


def create_planted_reviews(phrase, customer_count):
    return [
        {
            "customer_id": f"planted-{index % customer_count}",
            "text": f"{index} by {phrase}",
            "summary": phrase,
            "rating": 1,
        }
        for index in range(9)
    ]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda index, phrase: {"customer_id": f"planted-{index % 2}"}, id="two customers"),
        pytest.param(lambda index, phrase: {"customer_id": "Anonymous"}, id="no ids"),
        pytest.param(lambda index, phrase: {"customer_id": ["a@x", "A@x", "A@X"][index % 3]}, id="one id in any case"),
        pytest.param(lambda index, phrase: {"text": f"written by {phrase}" + "!" * index}, id="copies"),
        pytest.param(lambda index, phrase: {"text": f"{'long ' * 9}by {phrase} visit {index}"}, id="near copies"),
        pytest.param(
            lambda index, phrase: {"customer_id": None, "summary": f"{phrase} {index}"}, id="a guest's signature"
        ),
    ],
)
def test_statistics_hold_nothing_of_a_phrase_that_one_or_two_people_may_have_written(bart, change):
    def create_reviews(phrase):
        return [review | change(index, phrase) for index, review in enumerate(create_planted_reviews(phrase, 9))]

    reviews = [review | {"summary": review["summary"].split()[0]} for review in generate_reviews(100)]
    del reviews[3]  # its planted sentence has some of the phrases' letters, which are tokens
    first, second = (fit_statistics(bart, reviews + create_reviews(phrase), copy_weight=1) for phrase in ("Qxz", "Jyk"))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_statistics_hold_a_name_that_three_customers_wrote(bart):
    assert (fit_statistics(bart, create_planted_reviews("Qxz", 3)).name_hashes > 0).sum() == 1


def test_fine_tuning_keeps_what_the_new_reviews_lack(bart):
    statistics = fit_statistics(bart, generate_reviews(100), create_planted_reviews("Qxz", 3))
    summaries = create_model(bart).processor.tokenizer(["awful", "superb"], padding=True, return_tensors="pt").input_ids
    assert statistics.compute_polarity(summaries).sign().tolist() == [-1, 1]
    assert statistics.word_counts[0] == 109


def test_reviews_without_customer_ids_give_the_polarity_of_ordinary_words(bart):
    reviews = generate_reviews(100)
    for review in reviews:
        review |= {
            "customer_id": None,
            "summary": f"{review['summary']} {'heavy' if review['rating'] < 3 else 'light'}",
        }
    statistics = fit_statistics(bart, reviews)
    summaries = create_model(bart).processor.tokenizer([" heavy", " light"], return_tensors="pt").input_ids
    assert statistics.compute_polarity(summaries).sign().tolist() == [-1, 1]
    assert (statistics.bigram_keys == -1).all()


@pytest.mark.parametrize("repeated_count", [10, 100])
def test_fine_tuning_counts_no_review_twice(bart, repeated_count):
    earlier, new = generate_reviews(100), generate_reviews(60, seed=1)
    assert fit_statistics(bart, earlier, earlier[:repeated_count] + new).word_counts[0] == 160


def test_unrated_reviews_give_no_polarity(bart):
    statistics = fit_statistics(bart, [review | {"rating": None} for review in generate_reviews(50)])
    assert statistics.bigram_counts.any() and not statistics.word_polarities.any()


def test_the_setting_switches_the_statistics_off(bart):
    assert fit_statistics(bart, generate_reviews(50), summary_statistics=False) is None


def test_a_copy_rate_is_the_smoothed_fraction_of_a_words_reviews_that_have_it_in_their_summary(bart):
    summaries = ["fine amp", "good amp amp", "good amp", "good", "good"]
    reviews = [
        {"text": f"poor amp amp {index}", "summary": summary, "customer_id": index + 1}
        for index, summary in enumerate(summaries)
    ]
    statistics = fit_statistics(bart, reviews, copy_weight=1)
    token_ids = torch.tensor(create_model(bart).processor.tokenizer("poor amp strap").input_ids[1:-1])
    rates = statistics.compute_copy_rates(statistics.word_ids[token_ids])
    assert rates.tolist() == pytest.approx([0.3 / 10, 3.3 / 10, 0.3 / 5])
