"""The graph cut that moves a predicted outline onto a photo's outline."""

import torch

from splatent_core.direct.isolation.segmentation import ColourHistograms, OutlinePrior, segment_image
from splatent_core.direct.isolation.volume import compute_signed_distances

FLOOR, BLUE = torch.tensor([0.7, 0.65, 0.6])[:, None, None], torch.tensor([0.1, 0.2, 0.6])[:, None, None]


def create_rectangle(top, bottom, left, right):
    mask = torch.zeros(80, 80, dtype=torch.bool)
    mask[top:bottom, left:right] = True
    return mask


def segment_photo(image, predicted_mask, heights):
    image = image + 0.01 * torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    is_usable, histograms = torch.ones_like(predicted_mask), ColourHistograms()
    prior = OutlinePrior(compute_signed_distances(predicted_mask), is_usable, heights, ~is_usable, 6.0, 2.0)
    histograms.add_samples(image, prior.compute_sample_weights())
    return segment_image(image, FLOOR.expand_as(image), prior, histograms.compute_evidence_table())


def test_contact_shadow_is_not_part_of_the_subject():
    body, shadow = create_rectangle(10, 50, 20, 60), create_rectangle(50, 56, 20, 60) | create_rectangle(40, 70, 62, 80)
    image = torch.where(body, BLUE, torch.where(shadow, 0.5 * FLOOR, FLOOR))
    predicted_mask = create_rectangle(10, 56, 20, 60)
    assert torch.equal(segment_photo(image, predicted_mask, 20.0 * body), body)
    assert segment_photo(image, predicted_mask, 20.0 * predicted_mask)[50:55, 25:55].all(), "a raised base is kept"


def test_thin_part_of_low_contrast_is_kept():
    body, leg = create_rectangle(10, 40, 20, 60), create_rectangle(40, 75, 38, 41)
    image = torch.where(body | leg, 0.96 * FLOOR, FLOOR)
    assert segment_photo(image, body | leg, 20.0 * (body | leg))[leg].float().mean() > 0.9
