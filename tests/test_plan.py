from collections import Counter
from dataclasses import replace
from itertools import islice

from hypothesis import given
from hypothesis import strategies as st
from kit import caption, caption_set

from tagloom.engine.dataset.images.buckets import frame
from tagloom.engine.dataset.plan import Plan

IMAGES = st.lists(
    st.tuples(st.sampled_from([300, 500, 900]), st.sampled_from([1, 1, 3, 0.5, 2.5])), min_size=1, max_size=25
)


def planned(images, batch_size, seed=0):
    captions = caption_set([caption("m")] * len(images), seed=seed)
    examples = [e._replace(multiply=m) for e, (_, m) in zip(captions.dataset.examples, images, strict=True)]
    captions = replace(captions, dataset=replace(captions.dataset, examples=tuple(examples)))
    framings = [frame(width, 500, 512) for width, _ in images]
    return captions, framings, Plan(captions, [framings], batch_size)


def listed(batches):
    return [(batch.epoch, batch.rows.tolist(), batch.repeats.tolist()) for batch in batches]


@given(IMAGES, st.integers(1, 8), st.integers(0, 99))
def test_every_draw_is_trained_exactly_once_in_batches_of_one_bucket(images, batch_size, epoch):
    captions, framings, plan = planned(images, batch_size)
    batches = listed(plan.epoch(epoch))
    trained = sorted(
        (f"{row}.png", repeat) for _, rows, repeats in batches for row, repeat in zip(rows, repeats, strict=True)
    )
    assert trained == sorted((draw.image, draw.repeat) for draw in captions.preview(epoch))
    assert len(batches) == plan.batches_in(epoch)
    assert all(len({framings[row][:2] for row in rows}) == 1 and len(rows) <= batch_size for _, rows, _ in batches)
    short = Counter(framings[rows[0]][:2] for _, rows, _ in batches if len(rows) < batch_size)
    assert set(short.values()) <= {1}


@given(IMAGES, st.integers(1, 4), st.integers(0, 40))
def test_a_step_number_is_enough_to_go_on(images, batch_size, step):
    plan = planned(images, batch_size)[2]
    assert listed(islice(plan.batches(step), 5)) == listed(islice(plan.batches(0), step, step + 5))


def test_batches_differ_by_epoch_and_seed_and_buckets_interleave():
    images = [(300, 1), (900, 1)] * 20
    orders = [
        [rows for _, rows, _ in listed(planned(images, 2, seed)[2].epoch(e))] for seed, e in ((0, 0), (0, 1), (1, 0))
    ]
    assert len({frozenset(map(frozenset, order)) for order in orders}) == 3
    assert {rows[0] % 2 for rows in orders[0][:10]} == {0, 1}
