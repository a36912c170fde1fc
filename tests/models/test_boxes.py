import random

import numpy as np

from nuvec.models import boxes


def test_what_is_left_is_cut_into_pieces_that_cover_it_once():
    rng = random.Random(0)
    for _ in range(200):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 3))]
        whole, most = boxes.whole(shape), rng.randint(1, 20)
        left, covered = [whole], np.zeros(shape, int)
        for _ in range(rng.randint(0, 3)):
            taken = tuple(tuple(sorted(rng.sample(range(length + 1), 2))) for length in shape)
            left = boxes.without(left, taken)
            covered[boxes.index(taken, whole)] = 1
        for piece in (piece for box in left for piece in boxes.cut(box, most)):
            assert 0 < boxes.size_of(piece) <= most
            covered[boxes.index(piece, whole)] += 1
        assert (covered == 1).all()
