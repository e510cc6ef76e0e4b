"""Files in and out. common.py offers every public name of this package, and a script imports only that.

A file imports only from those above it, and none imports common.py or a script.

  base           UserError, the ranks' numbers, printing
  files          atomic writes, the cache
  downloads      finding, fetching and unpacking published files
  own_code       the user's own network and transform
  images         one image file
  splits         Split and Data; holding out
  decoding       many image files, into the cache
  labels         from a file's values to classes
  npz            reading a .npz safely
  arrays         a data set in a .npz
  tables         a table of labels
  folders        a data set in folders
  datasets       the named data sets
  checkpoints    reading weights; EncoderSpec
  foreign        other projects' encoders, and the hub
  seen           the images that a checkpoint was trained on
  outputs        choosing and locking an output folder
  older          all that older releases need
  encoders       from --checkpoint or --init to weights
  loading        from the data flags to a Data
  transfer_sets  the data sets of the IP-IRM paper's Table D.2
  runs           saving and resuming a trainer's checkpoint
  plots          figures
  health         a run's settings, effective rank and neighbours
  partitions     keeping and drawing partitions
  comparisons    several runs in one table
"""

from disentangled_io.arrays import DSPRITES_FACTORS
from disentangled_io.base import (
    FORMAT,
    Args,
    Argv,
    T,
    UserError,
    bar,
    fill_defaults,
    listing,
    notice,
    on_main,
    optional,
    rank,
    say,
    table,
    with_flags,
    world_size,
)
from disentangled_io.checkpoints import (
    CIFAR_COLOURS,
    COLOURS,
    IMAGENET_COLOURS,
    RESNET_BLOCKS,
    EncoderSpec,
    checkpoint_path,
    load_strictly,
    read_weights,
)
from disentangled_io.comparisons import (
    Training,
    distinct_sources,
    mean_and_deviation,
    method_names,
    plus_minus,
    read_training,
)
from disentangled_io.datasets import (
    DATASETS,
    IMAGENET100,
    MNIST_MD5,
    MNIST_URL,
    SOURCES,
    coloured_digits,
    load_cars3d,
    load_cdigits,
    load_cifar,
    load_cmnist,
    load_dsprites,
    load_imagenet,
    load_shapes3d,
    load_sprites,
    load_stl10,
    scan_cifar,
)
from disentangled_io.decoding import load_files, stored_size
from disentangled_io.downloads import download, locate, unpack
from disentangled_io.files import atomic, cache_entry, cached_images, fingerprint, reading, write_json, write_text
from disentangled_io.folders import LITTER, class_folders, find_images, load_classes, load_folder, visible
from disentangled_io.foreign import foreign_resnet
from disentangled_io.health import effective_rank
from disentangled_io.images import IMAGE_SUFFIXES, MAX_FILE_PIXELS, MAX_IMAGE_SIZE, ImageFiles, open_image, read_image
from disentangled_io.labels import encode_factors
from disentangled_io.loading import default_data_dir, find_factor, load_data, load_data_for, report_data
from disentangled_io.npz import npz_array, npz_images, open_npz
from disentangled_io.older import choose_out, digest_data, load_arrays, setting, update_args, write_config
from disentangled_io.outputs import FREE_SETTINGS, RUN_FILES, check_out, claim_out, write_split
from disentangled_io.partitions import (
    agreement,
    chance_agreement,
    describe_sides,
    draw_sides,
    final_partitions,
    keep_sides,
    keep_subsets,
    report_groups,
    report_sides,
    write_partitions,
)
from disentangled_io.plots import figure, plot_chunks, plot_curves, show_images
from disentangled_io.runs import read_run
from disentangled_io.seen import share_test_set, trained_on, unseen
from disentangled_io.splits import MAX_HELD_OUT, Data, Split, hold_out, join_splits, to_float
from disentangled_io.transfer_sets import TRANSFER_SETS, Listing, list_files, load_published
