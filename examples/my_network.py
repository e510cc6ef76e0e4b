"""A network and an augmentation of your own.

--arch names a function without arguments. It returns a module that maps B×3×H×W images to B×D features. The images
arrive normalised by ImageNet's colours, unless you give --colours.

--augment names a function of one photo, which is a uint8 3×H×W tensor in its true shape. It returns a square view of
side --image-size, as uint8 or as floats from 0 to 1, and without normalising it. It replaces all of our augmentation,
and is slower because it runs on the CPU, image by image. Resuming stays exact unless it has a random generator of its
own.

python simclr_ipirm.py --dataset photos/ --image-size 64 --arch examples/my_network.py:mobilenet \
    --augment examples/my_network.py:views
"""

from torch import nn
from torchvision import models
from torchvision.transforms import v2


def mobilenet() -> nn.Module:
    """B×3×H×W images -> B×576 features."""
    net = models.mobilenet_v3_small()
    net.classifier = nn.Identity()
    return net


# One uint8 3×H×W image -> one view of --image-size. The encoder normalises it.
views = v2.Compose(
    [
        v2.RandomResizedCrop(64, scale=(0.3, 1)),
        v2.RandomHorizontalFlip(),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
        v2.RandomRotation(15),
    ]
)
