"""Which images are copies of one picture: resized, saved again, or neighbouring frames of a clip."""

from __future__ import annotations

import numpy as np
from PIL import Image


def thumbnail(image: Image.Image, width: int = 8, height: int = 8) -> np.ndarray:
    return np.asarray(image.convert("L").resize((width, height), Image.Resampling.BILINEAR))


def thumbnails_of(images: np.ndarray) -> np.ndarray:
    """`thumbnail` of each of B×H×W×C images, in two calls: stacked to be narrowed, and side by side to be lowered."""
    count, height, width, _ = images.shape
    stacked = images.reshape(count * height, width, -1)
    narrow = thumbnail(Image.fromarray(stacked if stacked.shape[2] == 3 else stacked[:, :, 0]), height=count * height)
    side_by_side = np.hstack(np.split(narrow, count))  # H×8B
    return thumbnail(Image.fromarray(side_by_side), width=8 * count).reshape(8, count, 8).transpose(1, 0, 2)


def find_lookalikes(thumbnails: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    """A number that images share if a chain links their 8×8 grey thumbnails, in steps of 2.5 of 255 (RMS) at most."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    _, first, picture = np.unique(checksums, return_index=True, return_inverse=True)
    points, reach = thumbnails[first].reshape(-1, 64).astype(np.float32), 2.5 * 8
    # Copies are as near along the main axes, where a tree finds each picture's nearest few without trying all pairs.
    axes = np.linalg.eigh(np.cov(points.T, ddof=0))[1][:, -8:].astype(np.float32)
    nearest = KDTree(points @ axes).query(points @ axes, 8, distance_upper_bound=reach + 0.01)[1]
    own, place = np.nonzero(nearest < len(points))
    other = nearest[own, place]
    close = np.linalg.norm(points[own] - points[other], axis=1) <= reach
    links = coo_array((np.ones(close.sum(), bool), (own[close], other[close])), shape=(len(points), len(points)))
    return csgraph.connected_components(links, directed=False)[1][picture]


def number_copies(alike: np.ndarray, checksums: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """A number that the copies of one picture share. `alike` is from `find_lookalikes`.

    A set of look-alikes with over a twentieth of the pictures may be textures or dark photos, so there the pixels
    must match. But if `labels` show it to be a part of one class, as a clip's frames are, it counts as copies.
    """
    _, first, picture = np.unique(checksums, return_index=True, return_inverse=True)
    copies = alike.copy()
    for large in np.flatnonzero(np.bincount(alike[first]) > max(10, len(first) / 20)):
        members = alike == large
        if labels is None or not _is_part_of_a_class(members, labels):
            copies[members] = alike.max() + 1 + picture[members]
    return copies


def _is_part_of_a_class(members: np.ndarray, labels: np.ndarray) -> bool:
    classes = np.setdiff1d(labels[members], [-1])
    return len(classes) == 1 and members[labels == classes[0]].mean() < 0.9
